"""The sampling loop: policy, groups and a batch of envs, all as arrays."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from marl.envs.batch import EnvBatch, Transition
from marl.envs.encoding import Sight
from marl.rllib import streams
from marl.rllib.acting import Exploration, TeamActor
from marl.rllib.ledger import Ledger, Listeners
from marl.rllib.rollout import Episode, Rollout, Stream
from marl.rllib.settings import Settings

logger = logging.getLogger("marl")
RANDOM = "random"  # the baseline that every env has


class Sampler:
    _sight: Sight
    _memory: np.ndarray

    def __init__(
        self,
        envs: EnvBatch,
        actor: TeamActor,
        settings: Settings,
        listeners: Listeners,
        deadline: Callable[[], AbstractContextManager[Callable[[], object]]],
    ) -> None:
        self.envs, self._actor, self._settings, self._deadline = envs, actor, settings, deadline
        self._new_ledger = lambda: Ledger(
            envs.team, actor.learning, envs.num_envs, settings.team_reward, listeners
        )
        first = envs.hosts[0].context
        self._random = np.random.default_rng([first.seed, 1])
        self._first_seeds = [first.seed + env for env in range(envs.num_envs)]
        self._everyone = np.arange(envs.num_envs)
        self._unpaid = [group for group in envs.team.groups if group.name in actor.learning]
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
                step = self._limited(self.envs.step(action), self._settings.max_episode_steps)
                outcome = {
                    "action": action,
                    "log_prob": log_prob,
                    "reward": step.reward,
                    "team_rewards": self._ledger.add(sight.present, step),
                    "terminated": step.terminated,
                    "truncated": step.truncated,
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
        rows = streams.sort_by_env(blocks)
        earned = float(rows["team_rewards"][:, -1].sum())
        return Rollout(self._streams(rows), episodes, steps * self.envs.num_envs, earned)

    def play(
        self, seeds: Sequence[int], baseline: str | None = None, explore_at: int | None = None
    ) -> list[Episode]:
        """One whole episode for each seed, so that long episodes count as much as short ones."""
        self._interrupted, count = True, self.envs.num_envs
        if not seeds:
            return []
        exploration = None if explore_at is None else Exploration(self._random, explore_at)
        if baseline == RANDOM:
            exploration = Exploration(self._random, 0, uniform=True)
        longest = self._settings.evaluation_config.max_episode_steps
        most = min(longest, self._settings.max_episode_steps or longest)
        waiting, counted, episodes = list(seeds[count:]), set(range(min(count, len(seeds)))), []
        with self._deadline() as wind:
            self._start([*seeds[:count], *self.draw_seeds(count - len(counted))])
            while counted:
                wind()
                step = self._step(baseline, exploration, most)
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
        if most != self._settings.max_episode_steps and any(len(each) == most for each in episodes):
            logger.warning("Episodes were cut short by evaluation_config.max_episode_steps=%d.", most)
        return episodes

    def restart(self) -> None:
        """The next `collect` begins with new episodes."""
        self._interrupted = True

    def draw_seeds(self, count: int) -> list[int]:
        return self._random.integers(2**30, size=count).tolist()

    def _step(self, baseline: str | None, exploration: Exploration | None, most: int) -> Transition:
        if baseline in (None, RANDOM):
            action, _, self._memory = self._actor.act(self._sight, self._memory, exploration)
            step = self.envs.step(action)
        else:
            step = self.envs.step_baseline(str(baseline), self._sight)
        step = self._limited(step, most)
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

    def _limited(self, step: Transition, most: int | None) -> Transition:
        """Truncates the episodes that this step brings to `most` steps."""
        if most is None:
            return step
        return step._replace(
            truncated=step.truncated | ((self._ledger.lengths + 1 >= most) & ~step.terminated)
        )

    def _streams(self, rows: Stream) -> dict[str, Stream]:
        team, paid_apart = self.envs.team, self._settings.pays_agents
        self.envs.check_finite(rows)
        for group in [each for each in self._unpaid if rows["reward"][:, each.index].any()]:
            self._unpaid.remove(group)
            if not paid_apart and (doubt := group.cancelling(rows["reward"][:, group.index])):
                logger.warning(doubt)
        return {
            group.name: streams.group_stream(
                rows, group, None if paid_apart else rows["team_rewards"][:, column], actor.memory_size
            )
            for column, group in enumerate(team.groups)
            if (actor := self._actor.learning.get(group.name)) is not None
        }
