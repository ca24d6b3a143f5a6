"""The interface of a tier: it simulates the crowd, and returns what the cameras detect."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

Failures = dict[int, Exception]  # by env index
ABSENT = 1e6  # the coordinates of a person who is not in this episode


class Detections(NamedTuple):
    """The cameras' detections in one step, with the ground truth."""

    boxes: np.ndarray  # [E, C, P, 5]: left, top, right, bottom and size; zeros for those out of sight
    keypoints: np.ndarray  # [E, C, J, 3]: the target's x, y and expected error, in pixels
    joints: np.ndarray  # [E, J, 3]: its true pose
    people: np.ndarray  # [E, P, 3]: where everyone truly stands


class Tier(ABC):
    """A source of detections for a runner's envs."""

    @abstractmethod
    def reset(self, index: int, seed: int, failed: Failures) -> None:
        """Begins an episode in one env."""

    @abstractmethod
    def look(
        self, indices: list[int], positions: np.ndarray, angles: np.ndarray, advance: bool, failed: Failures
    ) -> Detections:
        """The detections from these camera poses. Envs in `failed` are skipped; new failures are added."""

    def frames(self, index: int) -> list[np.ndarray]:
        """One env's latest frames, in BGRA. Empty if the tier renders none."""
        return []

    def restart(self, index: int) -> None:  # noqa: B027 (optional)
        """Replaces one env's simulator, if it has one."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Ends every simulator."""
