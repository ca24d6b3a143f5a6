"""The `BatchedEnv` interface. In shapes, E is the number of envs and N the number of agents."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np


@dataclass
class Observation:
    """What a `BatchedEnv` returns from `reset`, and inside each `Step`. Shapes: E envs, N agents.

    Attributes:
        obs: An array `[E, N, ...]`, or a dict of them for a Dict space.
        state: The global state, `[E, ...]`. Only the mixer and the critic see it, never the actor.
        present: Bool `[E, N]`: which agents act on this step. None means all.
        action_mask: Bool `[E, N, actions]`, or `[E, N, choices, actions]` for MultiDiscrete. True is legal.
        failed: The error of each env that failed, by index. The runner ignores its rows and restarts it.
    """

    obs: Any
    state: np.ndarray | None = None
    present: np.ndarray | None = None
    action_mask: np.ndarray | None = None
    failed: Mapping[int, Exception] = field(default_factory=dict)


@dataclass
class Step:
    """The result of stepping every env of a `BatchedEnv` once. Shapes: E envs, N agents.

    Attributes:
        observation: The next observation. For an env whose episode ended, that episode's final one.
        reward: `[E, N]`, or `[E]` for a reward that all agents share.
        terminated: Bool `[E]`: the episode reached a terminal state.
        truncated: Bool `[E]`: the episode was cut short, for example by a time limit.
        metrics: Values to log, by name, each `[E]`.
        targets: Auxiliary targets, by name, each `[E, N, size]`, with NaN where unknown.
        flags: Bool `[E]` each, by name. Logged as the share of episodes in which it was ever true.
    """

    observation: Observation
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    metrics: Mapping[str, np.ndarray] = field(default_factory=dict)
    targets: Mapping[str, np.ndarray] = field(default_factory=dict)
    flags: Mapping[str, np.ndarray] = field(default_factory=dict)


class BatchedEnv(ABC):
    """The base class for a natively vectorised env: all the envs of one runner, stepped together as arrays.

    Build `marl.context().num_envs` envs. Do not auto-reset: the runner resets those whose episode has ended.

    Attributes:
        num_envs: The number of envs, E.
        possible_agents: The ids of the N agents, in the order of the agent axis.
        observation_space: One agent's: a Box, or a Dict of them. A uint8 image goes through a CNN.
        action_space: One agent's.
        auxiliary_targets: Declares the entries of `Step.targets`.
        stand_in: True if this is a cheap substitute for the evaluation env, whose scores are not reported.
    """

    num_envs: int
    possible_agents: Sequence[Hashable]
    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    auxiliary_targets: Mapping[str, Mapping[str, Any]] = {}
    stand_in = False

    @abstractmethod
    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        """Starts new episodes in the envs at `indices`, one seed each, and returns the rows of only those.

        To use a curriculum, also accept the keyword `options`.
        """

    @abstractmethod
    def step(self, actions: np.ndarray) -> Step:
        """Advances every env. `actions` is `[E, N, *action_space.shape]`; ignore those of absent agents."""

    def baselines(self) -> Mapping[str, Callable[[Observation], np.ndarray]]:
        """Scripted policies, by name, that `marl eval` runs on the same episodes as the trained policy."""
        return {}

    def render(self, index: int) -> np.ndarray | None:
        """Renders one env as uint8 `[height, width, RGB]`, for `marl eval --video` and `marl check`."""
        return None

    def restart(self, index: int) -> None:
        """Relaunches one env in `Observation.failed`. If this is not overridden, all envs are rebuilt."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (optional)
        """Stops any simulators, and frees the envs' other resources."""
