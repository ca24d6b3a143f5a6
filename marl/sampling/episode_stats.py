"""The running totals of a batch of episodes."""

from collections.abc import Callable, Container, Iterable, Sequence

import numpy as np

from marl.envs.specs.groups import Team
from marl.envs.specs.rewards import TeamRewards
from marl.envs.vector.pool import Transition
from marl.sampling.rollout import Episode

Listeners = dict[str, Callable[[Episode, int], None]]  # by callback name; only those that someone uses


class EpisodeStats:
    """The returns, lengths and metrics of the episodes under way, one for each env."""

    def __init__(self, team: Team, envs: int, rewards: TeamRewards, listeners: Listeners) -> None:
        self._names = [group.name for group in team.groups]
        self._rewards, self._listeners = rewards, listeners
        self._is_reported = [True] * envs
        self._returns = np.zeros((envs, len(team.groups) + 1))
        self._summed_returns = np.zeros(envs)
        self._lengths, self._agent_lengths = np.zeros(envs, int), np.zeros(envs, int)
        self._metrics: dict[str, np.ndarray] = {}  # [4, E]: sums, counts, the latest, and if any was true
        self._flags: set[str] = set()  # those that the env gives as true or false
        self._terminated, self._truncated = np.zeros((2, envs), bool)  # by the latest step
        self._episodes: dict[int, Episode] = {}

    def begin(self, indices: np.ndarray, episodes: Sequence[Episode], reported: Container[int]) -> None:
        """Starts an episode in each of these envs. Listeners are called only for the `reported` envs."""
        self._rewards.begin(indices)
        for totals in (self._returns, self._summed_returns, self._lengths, self._agent_lengths):
            totals[indices] = 0
        for totals in self._metrics.values():
            totals[:, indices] = 0
        for env, episode in zip(indices.tolist(), episodes, strict=True):
            self._is_reported[env] = env in reported
            self._episodes[env] = episode
            self._tell("on_episode_created", env)
            self._tell("on_episode_start", env)

    def add(self, acted: np.ndarray, step: Transition) -> np.ndarray:
        """Adds a step, and returns each group's reward and then the team's, `[E, groups + 1]`."""
        envs = np.s_[:] if len(step.envs) == len(self._lengths) else step.envs  # a slice is quicker
        rewards = self._rewards.combine(acted, step.reward, step.one_reward, envs)
        self._terminated[envs], self._truncated[envs] = step.terminated, step.truncated
        self._returns[envs] += rewards
        summed = step.reward.sum(1).astype(float)
        if step.one_reward.any():  # such a reward counts once
            summed /= np.where(step.one_reward, np.maximum(np.count_nonzero(step.reward, 1), 1), 1)
        self._summed_returns[envs] += summed
        self._lengths[envs] += 1
        self._agent_lengths[envs] += acted.sum(1)
        self._flags |= step.flags
        for name, values in step.metrics.items():
            totals = self._metrics.setdefault(name, np.zeros((4, len(self._lengths))))
            given = ~np.isnan(values)
            own, values = step.envs[given], values[given]
            totals[0, own] += values
            totals[1, own] += 1
            totals[2, own] = values
            totals[3, own[values != 0]] = 1
        if "on_episode_step" in self._listeners:
            for env in step.envs.tolist():
                self._update_episode(env)
                self._tell("on_episode_step", env)
        return rewards

    def drop(self, envs: Iterable[int]) -> dict[int, Episode]:
        """Removes these envs' episodes, and returns them as failed, with their totals so far."""
        lost = [env for env in envs if env in self._episodes]
        for env in lost:
            self._update_episode(env)
            self._episodes[env].has_failed = True
        return {env: self._episodes.pop(env) for env in lost}

    def never_begun(self, seed: int) -> Episode:
        """A failed episode of no steps, for a seed whose reset failed."""
        return Episode(f"{seed:08x}", seed, group_returns=dict.fromkeys(self._names, 0.0), has_failed=True)

    def finish(self, env: int) -> Episode:
        """The episode that the latest step has ended."""
        self._update_episode(env)
        self._tell("on_episode_end", env)
        return self._episodes.pop(env)

    def _update_episode(self, env: int) -> None:
        episode = self._episodes[env]
        *by_group, episode.team_return = self._returns[env].tolist()
        episode.group_returns = dict(zip(self._names, by_group, strict=True))
        episode.summed_return = float(self._summed_returns[env])
        episode.length, episode.agent_length = int(self._lengths[env]), int(self._agent_lengths[env])
        episode.is_terminated, episode.is_truncated = bool(self._terminated[env]), bool(self._truncated[env])
        episode.metrics, episode.flags = self._metrics_of(env), frozenset(self._flags)

    def _metrics_of(self, env: int) -> dict[str, float]:
        """Whether each flag was ever true, each number's mean, and then its last value."""
        metrics, lasts = {}, {}
        for name, totals in self._metrics.items():
            total, count, last, ever = totals[:, env].tolist()
            if name in self._flags:
                metrics[name] = ever
            elif count:
                metrics[name], lasts[f"{name}_last"] = total / count, last
        return metrics | {name: last for name, last in lasts.items() if name not in self._metrics}

    def _tell(self, event: str, env: int) -> None:
        if event in self._listeners and self._is_reported[env]:
            self._listeners[event](self._episodes[env], env)
