"""The sampling loop: policy, groups and a batch of envs, all as arrays."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from marl.envs.batch import EnvBatch, Transition
from marl.envs.encoding import Sight
from marl.envs.groups import Group, Team
from marl.errors import EnvError
from marl.rllib.ledger import Ledger, Listeners
from marl.rllib.rollout import Episode, Rollout, Stream

RANDOM = "random"  # the baseline that every env has


class Exploration(NamedTuple):
    random: np.random.Generator
    env_steps: int  # of the whole run, for schedules
    uniform: bool = False  # ignore the policy altogether


class Acting(Protocol):
    memory_size: int

    def act(
        self,
        obs: np.ndarray,
        present: np.ndarray,
        mask: np.ndarray,
        memory: np.ndarray,
        explore: Exploration | None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Actions `[E, N, K]`, their log-probabilities `[E, N]`, and the next memory `[E, N, H]`."""


class TeamActor:
    """Each group's actor, behind the team's arrays."""

    def __init__(self, team: Team, actors: Mapping[str, Acting]) -> None:
        self._team, self._actors = team, actors
        self._dtype = np.int64 if all(group.choices for group in team.groups) else np.float32

    def blank_memory(self, envs: int) -> np.ndarray:
        size = next(iter(self._actors.values())).memory_size
        return np.zeros((envs, len(self._team.agents), size), np.float32)

    def act(
        self, sight: Sight, memory: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shape = sight.present.shape
        actions = np.zeros((*shape, self._team.everyone.action_width), self._dtype)
        log_probs, remembered = np.zeros(shape, np.float32), np.empty_like(memory)
        for group in self._team.groups:
            own = group.index
            obs, mask = sight.obs[:, own, : group.obs_size], sight.action_mask[:, own, : group.choices]
            actions[:, own, : group.action_width], log_probs[:, own], remembered[:, own] = self._actors[
                group.name
            ].act(obs, sight.present[:, own], mask, memory[:, own], explore)
        return actions, log_probs, remembered


class Sampler:
    _sight: Sight
    _memory: np.ndarray

    def __init__(
        self,
        envs: EnvBatch,
        actor: TeamActor,
        team_reward: str,
        listeners: Listeners,
        deadline: Callable[[], AbstractContextManager[Callable[[], object]]],
    ) -> None:
        self.envs, self._actor, self._deadline = envs, actor, deadline
        self._new_ledger = lambda: Ledger(envs.team, envs.num_envs, team_reward, listeners)
        first = envs.hosts[0].context
        self._random = np.random.default_rng([first.seed, 1])
        self._first_seeds = [first.seed + env for env in range(envs.num_envs)]
        self._everyone = np.arange(envs.num_envs)
        self._interrupted = True  # no episodes are under way for `collect` to go on with

    def collect(self, steps: int, env_steps: int, explore: bool = True) -> Rollout:
        """`steps` steps of every env, going on from the last call."""
        exploration = Exploration(self._random, env_steps) if explore else None
        blocks: list[dict[str, np.ndarray]] = []
        episodes: list[Episode] = []
        fresh = np.ones(self.envs.num_envs, bool)
        with self._deadline() as wind:
            if self._interrupted:
                self._start(self._first_seeds or self.draw_seeds(self.envs.num_envs))
                self._first_seeds = []
            self._interrupted = True  # until this call returns: an exception leaves the envs out of step
            for _ in range(steps):
                wind()
                sight, memory = self._sight, self._memory
                action, log_prob, self._memory = self._actor.act(sight, memory, exploration)
                step = self.envs.step(action)
                reward = self._ledger.add(sight.present, step)
                outcome = {
                    "action": action,
                    "log_prob": log_prob,
                    "reward": reward,
                    "terminated": step.terminated,
                }
                blocks.append(
                    {"env": self._everyone, **vars(sight), "memory": memory, "fresh": fresh, **outcome}
                )
                self._sight, fresh = step.sight, step.terminated | step.truncated
                if fresh.any():
                    if len(cut := np.flatnonzero(step.truncated)):
                        blocks.append({"env": cut, **vars(step.sight.rows(cut)), "memory": self._memory[cut]})
                    ended = np.flatnonzero(fresh)
                    episodes += [self._ledger.finish(env, step) for env in ended.tolist()]
                    wind()
                    self._reset(ended, self.draw_seeds(len(ended)))
        blocks.append({"env": self._everyone, **vars(self._sight), "memory": self._memory, "fresh": fresh})
        self._interrupted = False
        return Rollout(self._streams(blocks), episodes, steps * self.envs.num_envs)

    def play(
        self, seeds: Sequence[int], baseline: str | None = None, explore_at: int | None = None
    ) -> list[Episode]:
        """One whole episode for each seed, so that long episodes count as much as short ones."""
        self._interrupted, count = True, self.envs.num_envs
        if not seeds:
            return []
        exploration = None if explore_at is None else Exploration(self._random, explore_at)
        if baseline == RANDOM:
            exploration = Exploration(np.random.default_rng(list(seeds)), 0, uniform=True)
        waiting, counted, episodes = list(seeds[count:]), set(range(min(count, len(seeds)))), []
        with self._deadline() as wind:
            self._start([*seeds[:count], *self.draw_seeds(count - len(counted))])
            while counted:
                wind()
                step = self._step(baseline, exploration)
                ended = np.flatnonzero(step.terminated | step.truncated)
                next_seeds = self.draw_seeds(len(ended))  # for envs with nothing left to play
                for row, env in enumerate(ended.tolist()):
                    if env in counted:
                        episodes.append(self._ledger.finish(env, step))
                        if waiting:
                            next_seeds[row] = waiting.pop(0)
                        else:
                            counted.remove(env)
                if len(ended) and counted:
                    wind()
                    self._reset(ended, next_seeds)
        return episodes

    def restart(self) -> None:
        """The next `collect` begins with new episodes."""
        self._interrupted = True

    def draw_seeds(self, count: int) -> list[int]:
        return self._random.integers(2**30, size=count).tolist()

    def _step(self, baseline: str | None, exploration: Exploration | None) -> Transition:
        if baseline in (None, RANDOM):
            action, _, self._memory = self._actor.act(self._sight, self._memory, exploration)
            step = self.envs.step(action)
        else:
            step = self.envs.step_baseline(str(baseline), self._sight)
        self._ledger.add(self._sight.present, step)
        self._sight = step.sight
        return step

    def _start(self, seeds: Sequence[int]) -> None:
        self._ledger = self._new_ledger()
        self._sight = Sight.empty(self.envs.team, len(seeds))
        self._memory = self._actor.blank_memory(len(seeds))
        self._reset(self._everyone, seeds)

    def _reset(self, indices: np.ndarray, seeds: Sequence[int]) -> None:
        self._sight.put(indices, self.envs.reset(indices, seeds))
        self._memory[indices] = 0
        self._ledger.begin(indices, seeds)

    def _streams(self, blocks: list[dict[str, np.ndarray]]) -> dict[str, Stream]:
        """Sorts blocks, which are in order of time, by env. What a block lacks is zero."""
        envs = np.concatenate([block["env"] for block in blocks])
        order = np.argsort(envs, kind="stable")
        rows = {}
        for name, like in blocks[0].items():
            parts: list[Any] = [
                block[name] if name in block else np.zeros((len(block["env"]), *like.shape[1:]), like.dtype)
                for block in blocks
            ]
            rows[name] = np.concatenate(parts)[order]
        rows["acted"] = np.repeat(["action" in block for block in blocks], [len(b["env"]) for b in blocks])[
            order
        ]
        self._check_finite(rows)
        return {
            group.name: _own_part(rows, group, column) for column, group in enumerate(self.envs.team.groups)
        }

    def _check_finite(self, rows: Stream) -> None:
        """One NaN would poison the normalisers and every later gradient."""
        for name in ("obs", "state", "reward"):
            if not np.isfinite(rows[name]).all():
                row, *rest = np.argwhere(~np.isfinite(rows[name]))[0]
                whose = f" of {self.envs.team.agents[rest[0]].name}" if name == "obs" else ""
                raise EnvError(
                    f"The {name.replace('obs', 'observation')}{whose} holds a NaN or an infinity, in env "
                    f"{rows['env'][row]} of runner {self.envs.hosts[0].context.runner_index}."
                )


def _own_part(rows: Stream, group: Group, column: int) -> Stream:
    own = group.index
    action = rows["action"][:, own, : group.action_width]
    return {
        "obs": rows["obs"][:, own, : group.obs_size],
        "action_mask": rows["action_mask"][:, own, : group.choices],
        "action": action.astype(np.int64, copy=False) if group.choices else action,
        "reward": rows["reward"][:, column],
        **{name: rows[name][:, own] for name in ("present", "log_prob", "memory")},
        **{name: rows[name] for name in ("state", "terminated", "acted", "fresh")},
    }
