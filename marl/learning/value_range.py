"""The values that a group's rewards allow."""

from dataclasses import dataclass

import numpy as np

LEEWAY = 0.1  # of the range, for ordinary errors
LONGEST_HORIZON = 10_000  # in steps, where there is next to no discount


@dataclass
class RewardRange:
    """The lowest and the highest reward so far. They include 0, which an episode's end pays for ever."""

    low: float = 0.0
    high: float = 0.0

    def widen(self, rewards: np.ndarray) -> None:
        """Takes in new rewards."""
        self.low, self.high = float(rewards.min(initial=self.low)), float(rewards.max(initial=self.high))

    def values(self, gamma: float) -> tuple[float, float]:
        """The lowest and the highest value that a learner may plausibly hold."""
        horizon = 1 / max(1 - gamma, 1 / LONGEST_HORIZON)
        return self.low * horizon, self.high * horizon

    def is_exceeded_by(self, value: float, gamma: float) -> bool:
        """Whether no policy could earn nearly this value."""
        low, high = self.values(gamma)
        leeway = max(LEEWAY * (high - low), self.high - self.low)
        return leeway > 0 and not low - leeway <= value <= high + leeway
