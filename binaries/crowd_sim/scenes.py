"""Where the crowd walks. Centimetres."""

import math
from typing import NamedTuple

import numpy as np


class Ground(NamedTuple):
    """A square floor, with any ceiling and pillars."""

    half_width: float = 500.0
    ceiling: float = math.inf
    pillars: tuple[tuple[float, float, float], ...] = ()  # x, y and radius

    def pillar_array(self) -> np.ndarray:
        """The pillars as `[count, 3]`."""
        return np.array(self.pillars, float).reshape(-1, 3)


SCENES = {
    "open": Ground(),
    "crowd": Ground(half_width=400.0),
    "hall": Ground(
        ceiling=250.0, pillars=tuple((x, y, 35.0) for x in (-300.0, 0.0, 300.0) for y in (-180.0, 180.0))
    ),
}
