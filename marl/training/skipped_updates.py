"""Counting a group's updates that were not finite, on the learner's device, so that none waits for it."""

import math

import torch
from torch import Tensor


class SkippedUpdates:
    """Those of the present round, and those in a row, with the loss of the last update that was made."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.in_a_row = device, torch.zeros((), device=device)
        self.begin_round()

    def begin_round(self) -> None:
        """Forgets all but those in a row."""
        self.count = torch.zeros((), device=self._device)
        self.last_loss = torch.full((), math.nan, device=self._device)

    def note(self, loss: Tensor, is_finite: Tensor) -> None:
        """Takes note of one update."""
        self.count, self.last_loss = self.count + ~is_finite, loss.where(is_finite, self.last_loss)
        self.in_a_row = (self.in_a_row + 1) * ~is_finite
