"""What the env needs of a tier: a crowd that walks, and what cameras find of it."""

from typing import NamedTuple, Protocol

import numpy as np

Failures = dict[int, Exception]  # by env index


class Sighting(NamedTuple):
    boxes: np.ndarray  # [E, C, P, 5]: left, top, right, bottom and size; zeros for those out of sight
    keypoints: np.ndarray  # [E, C, J, 3]: the target's x, y and expected error, in pixels
    joints: np.ndarray  # [E, J, 3]: its true pose
    people: np.ndarray  # [E, P, 3]: where everyone truly stands


class Tier(Protocol):
    def reset(self, index: int, seed: int, failed: Failures) -> None: ...

    def look(
        self, indices: list[int], positions: np.ndarray, angles: np.ndarray, advance: bool, failed: Failures
    ) -> Sighting:
        """An env in `failed` sees nothing, and one that fails is added."""

    def frames(self, index: int) -> list[np.ndarray]:
        """The latest, in BGRA, if there are any."""

    def restart(self, index: int) -> None: ...

    def close(self) -> None: ...
