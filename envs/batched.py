"""The batched env protocol. Shapes: E envs, N agents."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np


@dataclass
class Observation:
    """What the envs show after a reset or a step."""

    obs: Any  # an array [E, N, ...], or a dict of them for a Dict space
    state: np.ndarray | None = None  # [E, ...], for the mixer and the critic, never for the actor
    present: np.ndarray | None = None  # bool [E, N]: who acts now; None means everyone
    action_mask: np.ndarray | None = None  # bool [E, N, actions]; for MultiDiscrete [E, N, choices, actions]
    # By env index: what went wrong in those whose rows mean nothing. The runner restarts them.
    failed: Mapping[int, Exception] = field(default_factory=dict)


@dataclass
class Step:
    """The result of one step of every env."""

    observation: Observation  # where an episode ended, its last observation
    reward: np.ndarray  # [E, N], or [E] for a reward that all share
    terminated: np.ndarray  # bool [E]: no more reward can follow
    truncated: np.ndarray  # bool [E]: cut short, as by a time limit
    metrics: Mapping[str, np.ndarray] = field(default_factory=dict)  # each [E]; see docs/envs.md
    targets: Mapping[str, np.ndarray] = field(default_factory=dict)  # each [E, N, size]; NaN where unknown


class BatchedEnv(ABC):
    """All the envs of one runner, stepped together as arrays.

    Build `marl.context().num_envs` of them. The runner resets those whose episode has ended.
    """

    num_envs: int
    possible_agents: Sequence[Hashable]
    observation_space: gymnasium.Space  # of one agent: a Box, or a Dict of them; a uint8 image gets a CNN
    action_space: gymnasium.Space  # of one agent
    auxiliary_targets: Mapping[str, Mapping[str, Any]] = {}  # what `Step.targets` holds; see docs/envs.md
    stand_in = False  # a cheap model of the env that is built for evaluation, so its scores are not reported

    @abstractmethod
    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        """Starts new episodes in the envs at `indices`, and returns the rows of those alone.

        For a curriculum it must also take the keyword `options`.
        """

    @abstractmethod
    def step(self, actions: np.ndarray) -> Step:
        """Advances every env. `actions` is `[E, N, *action_space.shape]`; ignore those of absent agents."""

    def baselines(self) -> Mapping[str, Callable[[Observation], np.ndarray]]:
        """Scripted policies, by name, that `marl eval` plays on the same episodes as the trained one."""
        return {}

    def render(self, index: int) -> np.ndarray | None:
        """One env as uint8 `[height, width, RGB]`, for `marl eval --video` and `marl check`."""
        return None

    def restart(self, index: int) -> None:
        """Relaunches one env that `failed`, before its next reset. Without this, all are rebuilt."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (optional)
        """Ends simulators and frees whatever else the envs hold."""


def restarts_alone(env: BatchedEnv) -> bool:
    """Whether it has a `restart`."""
    return type(env).restart is not BatchedEnv.restart
