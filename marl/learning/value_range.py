"""The range of values that a group's rewards make possible, to detect a critic that has diverged."""

from dataclasses import dataclass

import numpy as np

LEEWAY = 0.1  # a share of the range, to allow for ordinary estimation errors
LONGEST_HORIZON = 10_000  # in steps, for a gamma of 1 or nearly 1


@dataclass
class RewardRange:
    """The lowest and the highest reward so far. The range includes 0, the reward after an episode ends."""

    low: float = 0.0
    high: float = 0.0

    def widen(self, rewards: np.ndarray) -> None:
        """Extends the range to include these rewards."""
        self.low, self.high = float(rewards.min(initial=self.low)), float(rewards.max(initial=self.high))

    def values(self, gamma: float) -> tuple[float, float]:
        """The lowest and the highest value that a learner may plausibly hold."""
        horizon = 1 / max(1 - gamma, 1 / LONGEST_HORIZON)
        return self.low * horizon, self.high * horizon

    def is_exceeded_by(self, value: float, gamma: float) -> bool:
        """Whether `value` lies clearly outside what any policy could earn."""
        low, high = self.values(gamma)
        leeway = max(LEEWAY * (high - low), self.high - self.low)
        return leeway > 0 and not low - leeway <= value <= high + leeway
