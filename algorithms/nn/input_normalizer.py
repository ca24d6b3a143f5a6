"""Standardises a network's inputs, and keeps sentinels and rare readings apart from the rest."""

import torch
from torch import Tensor

from marl.algorithms.nn.normalizers import INFINITE, Normalizer
from marl.config.architecture import Architecture

KNEE = 5.0  # in deviations: from here on, readings are squeezed so that the largest just fits
# Of variance / mean deviation. A normal input's is 1.25 deviations, and a rare one's half of its size.
RARE_SCALE = 0.7
BINS = 16  # of sizes: below 1, and then each 4 times the last
FIRST_FAR_BIN = 4  # 64 and more
FEWEST_NEAR, RARE_SHARE = 16, 0.1


class InputNormalizer(Normalizer):
    """A Normalizer with three more rules, if it is `robust`.

    Readings far above all the rest, such as 1e6 for "no hit", stay out of the statistics. An input that is
    nearly always the same is scaled by the size of its rare changes. The tails are squeezed, and not cut off.
    The switch is saved with the weights, so those that were trained without it go on as they began.
    """

    robust: Tensor
    sizes: Tensor  # how many readings, other than 0, each bin has had
    deviation: Tensor  # the mean absolute one
    peak: Tensor  # the largest distance from the mean so far
    slope: Tensor  # of the tails

    def __init__(self, *shape: int, architecture: Architecture, is_image: bool = False) -> None:
        active, robust = (
            architecture["normalize_observations"],
            architecture.get("robust_normalization", False),
        )
        super().__init__(*shape, active=active, scale=1 / 255 if is_image else 1.0)
        self.is_robust, self._is_image = robust, is_image  # reading the buffer would wait for the GPU
        self.register_buffer("robust", torch.tensor(robust))
        self.register_buffer("sizes", torch.zeros(BINS, *shape, dtype=torch.int64))
        self.register_buffer("deviation", torch.zeros(shape))
        self.register_buffer("peak", torch.zeros(shape))
        self.register_buffer("slope", torch.ones(shape))

    @property
    def squeezes(self) -> bool:
        """Whether it has tails. Bytes have no far readings, and images are too large for more passes."""
        return self.active and self.is_robust and not self._is_image

    def forward(self, values: Tensor) -> Tensor:
        if not self.squeezes:
            return super().forward(values)
        scaled = (values - self.mean).mul_(self.scale)
        middle = scaled.clamp(-KNEE, KNEE)
        return (middle + (scaled - middle) * self.slope).clamp_(-self.limit, self.limit)

    @torch.no_grad()
    def update(self, values: Tensor, counted: Tensor) -> None:
        if not (self.active and self.is_robust and self.mean.numel()):
            return super().update(values, counted)
        counted = counted.expand_as(values).reshape(-1, *self.mean.shape)
        values = values.reshape(counted.shape).float()
        counted = counted & (values.abs() < INFINITE)
        near = counted & self._are_near(values.abs().where(counted, 0)) if self.squeezes else counted
        super().update(values, near)
        distance = (values - self.mean).abs().where(counted, 0)
        added = distance.where(near, 0).sum(0) - near.sum(0) * self.deviation
        self.deviation += added / self.count.clamp(min=1)
        self.peak.copy_(torch.cat([self.peak[None], distance]).amax(0))
        rare_size = RARE_SCALE * self.variance / self.deviation.clamp(min=1 / INFINITE)
        self.scale.copy_(self.scale.minimum(1 / rare_size).where(self.deviation > 0, self.scale))
        beyond = (self.peak * self.scale - KNEE).clamp(min=self.limit - KNEE, max=INFINITE)
        self.slope.copy_((self.limit - KNEE) / beyond)

    def _are_near(self, sizes: Tensor) -> Tensor:
        """Counts the readings' sizes, and returns which of them belong in the statistics."""
        bins = (sizes.log2() / 2 + 1).clamp(0, BINS - 1).long()
        was_near = _near_bins(self.sizes) & (self.sizes > 0)
        self.sizes.scatter_add_(0, bins, (sizes > 0).long())
        near = _near_bins(self.sizes)
        # The statistics begin again where they hold readings that have turned out to be far.
        self.count.masked_fill_((was_near & ~near).any(0), 0)
        return near.gather(0, bins)


def _near_bins(counts: Tensor) -> Tensor:
    """The bins `[BINS, ...]` below the first gap of two, if what lies beyond is rare or all in one bin."""
    used, below = (counts > 0).long(), counts.cumsum(0)
    used_from_here = used.sum(0) - used.cumsum(0) + used
    from_here = below[-1] - below + counts
    is_odd = (used_from_here == 1) | (from_here <= RARE_SHARE * below[-1])
    after_gap = (used > 0) & (used.roll(1, 0) + used.roll(2, 0) == 0) & (below - counts >= FEWEST_NEAR)
    far_begins = after_gap & is_odd
    far_begins[:FIRST_FAR_BIN].zero_()
    return far_begins.cumsum(0) == 0
