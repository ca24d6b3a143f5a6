"""An action space as plain data, and how rows of actions map to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.errors import ConfigError


@dataclass(frozen=True)
class Actions:
    """An action space. Inside marl an action is a row: choices counted from 0, or values in [-1, 1]."""

    shape: list[int]
    dtype: str
    low: list[float | None]  # None where a Box is unbounded
    high: list[float | None]  # for choices, the last one

    @classmethod
    def of(cls, space: spaces.Space) -> "Actions":
        low: Any
        high: Any
        if isinstance(space, spaces.Discrete):
            low, high = int(space.start), int(space.start) + int(space.n) - 1
        elif isinstance(space, spaces.MultiDiscrete):
            low, high = space.start, space.start + space.nvec - 1
        elif isinstance(space, spaces.MultiBinary):
            low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype or float, np.floating):
            low, high = space.low, space.high
        else:
            raise ConfigError(
                f"Cannot act in the space {space!r}. Use Gymnasium's Discrete, MultiDiscrete, MultiBinary "
                "or a Box of floats."
            )
        # Some envs write float32's largest value for "no bound".
        low, high = ([x if abs(x) < 1e30 else None for x in np.ravel(side).tolist()] for side in (low, high))
        return cls(list(space.shape or ()), str(space.dtype), low, high)

    @property
    def continuous(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_discrete(self) -> bool:
        """Whether the space is a plain Discrete."""
        return not self.continuous and not self.shape

    @property
    def width(self) -> int:
        return len(self.low)

    @property
    def choices(self) -> list[int]:
        low, high = self._bounds()
        return [] if self.continuous else (high - low + 1).astype(int).tolist()

    def ranges(self) -> tuple[np.ndarray, ...]:
        """A row `x` means `centre + scale * x`, kept from `low` to `high`. Those four, in that order."""
        low, high = self._bounds()
        bounded = np.isfinite(low) & np.isfinite(high) & self.continuous
        scale = np.where(bounded, (high - low) / 2, 1)
        return np.where(bounded, low + scale, 0) if self.continuous else low, scale, low, high

    def decoder(self) -> Callable[[np.ndarray], Any]:
        """A function from rows `[..., width or more]` to the env's actions `[..., *shape]`."""
        (centre, scale, low, high), width, shape, dtype = (
            self.ranges(),
            self.width,
            tuple(self.shape),
            self.dtype,
        )

        def decode(rows: np.ndarray) -> np.ndarray:
            values = (centre + scale * rows[..., :width]).clip(low, high)
            return values.astype(dtype).reshape(rows.shape[:-1] + shape)

        return decode

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low = np.array([-np.inf if x is None else x for x in self.low], float)
        return low, np.array([np.inf if x is None else x for x in self.high], float)
