"""The sampling loop: policy, groups and a batch of envs, all as arrays."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from marl.config.settings import Settings
from marl.envs.specs.encoding import ObsBatch
from marl.envs.vector.pool import EnvPool, Transition
from marl.envs.vector.supervisor import Supervisor
from marl.processes import events
from marl.sampling import rollout_buffer
from marl.sampling.acting import Exploration, TeamActor
from marl.sampling.episode_stats import EpisodeStats, Listeners
from marl.sampling.monitor import RunnerMonitor
from marl.sampling.rollout import Episode, Rollout, Stream
from marl.sampling.timing import Laps

logger = logging.getLogger("marl")
RANDOM = "random"  # the baseline that every env has
EVALUATION_TRIES = 3


class Sampler:
    def __init__(
        self,
        envs: EnvPool,
        actor: TeamActor,
        settings: Settings,
        listeners: Listeners,
        monitor: RunnerMonitor,
    ) -> None:
        self.envs, self._actor, self._settings, self._monitor = envs, actor, settings, monitor
        self._act = monitor.timed("the policy", actor.act)
        self._stats = EpisodeStats(envs.team, actor.learning, envs.num_envs, settings.team_reward, listeners)
        self.supervisor = Supervisor(envs, None if settings.local else settings.max_restarts)
        first = envs.workers[0].context
        self.rng = np.random.default_rng([first.seed, 1])
        self._first_seeds = [first.seed + env for env in range(envs.num_envs)]
        self._everyone = np.arange(envs.num_envs)
        self._unpaid = [group for group in envs.team.groups if group.name in actor.learning]
        self._obs_batch, self._memory = (
            ObsBatch.empty(envs.team, envs.num_envs),
            actor.blank_memory(envs.num_envs),
        )
        self._interrupted = False  # by an exception, which leaves the envs out of step

    @property
    def held_up(self) -> bool:
        """Whether a long restart is due, which other runners should not have to wait for."""
        return self._monitor.replaceable and self._settings.num_env_runners > 1 and self.supervisor.held_up

    def collect(self, steps: int, env_steps: int, explore: bool = True) -> Rollout:
        """`steps` steps an env, going on from the last call. Up to twice that makes up for idle envs."""
        exploration = Exploration(self.rng, env_steps) if explore else None
        blocks: list[dict[str, np.ndarray]] = []
        episodes: list[Episode] = []
        supervisor, count = self.supervisor, self.envs.num_envs
        fresh = np.ones(count, bool)
        needs_bootstrap = np.zeros(count, bool)  # the env's last row needs one after it, to bootstrap from
        if self._interrupted:
            supervisor.drop_episodes()
        self._interrupted, taken, rounds, laps = True, 0, 0, Laps()
        while taken <= (steps - 1) * count and rounds < 2 * steps:
            if taken and (self._monitor.recycle_reason or self.held_up):
                break
            if supervisor.idle:
                idle = np.array(sorted(supervisor.idle))
                if len(cut := idle[needs_bootstrap[idle]]):
                    blocks.append(
                        {"env": cut, **vars(self._obs_batch.rows(cut)), "memory": self._memory[cut]}
                    )
                needs_bootstrap[idle], fresh = False, fresh.copy()
                fresh[idle] = True
                laps.end("transfer")
                self._begin_episodes(self._training_seeds, patient=False)
                laps.end("simulator")
                if not supervisor.can_step:
                    continue
            obs_batch, memory, waiting = self._obs_batch, self._memory, list(supervisor.idle)
            laps.end("transfer")
            action, log_prob, self._memory = self._act(obs_batch, memory, exploration)
            laps.end("policy")
            step = self.envs.step(action)
            laps.end("simulator")
            step = self._screened(step, self._settings.max_episode_steps)
            acted = np.ones(count, bool)
            acted[list(supervisor.idle)] = False
            block = {
                "env": self._everyone,
                **vars(obs_batch),
                "memory": memory,
                "fresh": fresh,
                "acted": acted,
                "action": action,
                "log_prob": log_prob,
                "reward": step.reward,
                "team_rewards": self._stats.add(obs_batch.present, step),
                "terminated": step.terminated,
                "truncated": step.truncated,
                "targets": step.targets,
            }
            blocks.append({key: np.delete(a, waiting, 0) for key, a in block.items()} if waiting else block)
            self._obs_batch, fresh, needs_bootstrap = (
                step.obs_batch,
                np.zeros(count, bool),
                acted & ~step.terminated,
            )
            taken, rounds = taken + count - len(supervisor.idle), rounds + (len(supervisor.idle) < count)
            episodes += self._finish_episodes(step).values()
        blocks.append(
            {"env": self._everyone, **vars(self._obs_batch), "memory": self._memory, "fresh": fresh}
        )
        self._interrupted = False
        rows = rollout_buffer.sort_by_env(blocks)
        earned = float(rows["team_rewards"][:, -1].sum())
        rollout = Rollout(self._streams(rows), episodes, taken, earned)
        laps.end("transfer")
        rollout.seconds = laps.totals()
        return rollout

    def play(
        self,
        seeds: Sequence[int],
        baseline: str | None = None,
        explore_at: int | None = None,
        watch: Callable[[int], None] = lambda env: None,
    ) -> list[Episode]:
        """One whole episode for each seed, so that long episodes count as much as short ones.

        `watch` gets each env that plays one, before each step.
        """
        exploration = None if explore_at is None else Exploration(self.rng, explore_at)
        if baseline == RANDOM:
            exploration = Exploration(self.rng, 0, uniform=True)
        longest = self._settings.evaluation_config.max_episode_steps
        most = min(longest, self._settings.max_episode_steps or longest)
        waiting, episodes = [(seed, 1) for seed in seeds], []
        counted: dict[int, tuple[int, int]] = {}  # by env: its seed, and the number of this try

        def deal(ready: np.ndarray) -> list[int]:
            counted.update((env, waiting.pop(0)) for env in ready.tolist()[: len(waiting)])
            spare = self.draw_seeds(len(ready))  # for envs with nothing left to play
            return [counted.get(env, [seed])[0] for env, seed in zip(ready.tolist(), spare, strict=True)]

        self.restart()
        self.supervisor.drop_episodes()
        while counted or waiting:
            if self.supervisor.idle:
                self._begin_episodes(deal, patient=True)
            if self.supervisor.can_step:
                for env in counted.keys() - self.supervisor.idle:
                    watch(env)
                for env, episode in self._finish_episodes(self._step(baseline, exploration, most)).items():
                    episodes += [episode] * (counted.pop(env, None) is not None)
            for seed, tries in [counted.pop(env) for env in sorted(self.supervisor.idle & counted.keys())]:
                if tries < EVALUATION_TRIES:
                    waiting.append((seed, tries + 1))
                else:
                    message = (
                        f"The episode of seed {seed} failed {tries} times, and is left out of the scores."
                    )
                    events.report("episode_skipped", message)
        if most != self._settings.max_episode_steps and any(len(each) == most for each in episodes):
            logger.warning("Episodes were cut short by evaluation_config.max_episode_steps=%d.", most)
        return episodes

    def restart(self) -> None:
        """The next `collect` begins with new episodes."""
        self._interrupted = True

    def set_rng(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state, self._first_seeds = state, []
        self.restart()

    def draw_seeds(self, count: int) -> list[int]:
        return self.rng.integers(2**30, size=count).tolist()

    def _training_seeds(self, ready: np.ndarray) -> list[int]:
        first, self._first_seeds = self._first_seeds[: len(ready)], []
        return first or self.draw_seeds(len(ready))

    def _step(self, baseline: str | None, exploration: Exploration | None, most: int) -> Transition:
        if baseline in (None, RANDOM):
            action, _, self._memory = self._act(self._obs_batch, self._memory, exploration)
            step = self.envs.step(action)
        else:
            step = self.envs.step_baseline(str(baseline), self._obs_batch)
        step = self._screened(step, most)
        self._stats.add(self._obs_batch.present, step)
        self._obs_batch = step.obs_batch
        return step

    def _begin_episodes(self, seeds_for: Callable[[np.ndarray], list[int]], patient: bool) -> None:
        if begun := self.supervisor.reset(seeds_for, patient):
            self._obs_batch.put(begun.envs, begun.obs_batch)
            self._memory[begun.envs] = 0
            self._stats.begin(begun.envs, begun.seeds)
        elif not self.supervisor.can_step:
            time.sleep(0.01)

    def _finish_episodes(self, step: Transition) -> dict[int, Episode]:
        if not len(ended := np.flatnonzero(step.terminated | step.truncated)):
            return {}
        self.supervisor.finish(ended)
        return {env: self._stats.finish(env, step) for env in ended.tolist()}

    def _screened(self, step: Transition, most: int | None) -> Transition:
        step = self.supervisor.screen(self._limited(step, most))
        self._stats.drop(self.supervisor.idle)
        return step

    def _limited(self, step: Transition, most: int | None) -> Transition:
        """Truncates the episodes that this step brings to `most` steps."""
        if most is None:
            return step
        return step._replace(
            truncated=step.truncated | ((self._stats.lengths + 1 >= most) & ~step.terminated)
        )

    def _streams(self, rows: Stream) -> dict[str, Stream]:
        team, paid_apart = self.envs.team, self._settings.pays_agents
        for group in [each for each in self._unpaid if rows["reward"][:, each.index].any()]:
            self._unpaid.remove(group)
            if not paid_apart and (doubt := group.cancelling(rows["reward"][:, group.index])):
                logger.warning(doubt)
        return {
            group.name: rollout_buffer.group_stream(
                rows, group, None if paid_apart else rows["team_rewards"][:, column], actor.memory_size
            )
            for column, group in enumerate(team.groups)
            if (actor := self._actor.learning.get(group.name)) is not None
        }
