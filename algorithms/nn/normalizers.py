"""Normalisation of inputs, rewards and hidden layers. Its state is in buffers, which go with the weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from marl.config.architecture import Architecture

INFINITE = 1e30  # larger readings count as infinite, since some envs write float32's maximum for that
ROUNDING = 2e-7  # the relative rounding error of a float32
KNEE = 5.0  # in standard deviations; beyond it, readings are compressed so that the largest just fits
# A factor on variance / mean absolute deviation. That ratio is 1.25 standard deviations for a Gaussian input,
# and half of the signal's size for one that is rarely on.
RARE_SCALE = 0.7
BINS = 16  # of a histogram of magnitudes: below 1, and then each 4 times the last
FIRST_FAR_BIN = 4  # only magnitudes of 64 and more can be outliers
FEWEST_NEAR, RARE_SHARE = 16, 0.1
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "elu": nn.functional.elu,
    "silu": nn.functional.silu,
}


class Normalizer(nn.Module):
    """Standardises by the running mean and variance. If it is not `active`, it only multiplies by `scale`.

    An infinite reading, such as a ray's that hits nothing, is not counted, and comes out as `limit`.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, *shape: int, active: bool = True, limit: float = 10.0, scale: float = 1.0) -> None:
        super().__init__()
        self.active, self.limit = active, limit
        self.register_buffer("count", torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))  # squares need the range
        self.register_buffer("scale", torch.full(shape, scale))

    def forward(self, values: Tensor) -> Tensor:
        """The standardised values."""
        scaled = (values - self.mean).mul_(self.scale)
        if self.active:
            return scaled.clamp_(-self.limit, self.limit)
        return scaled.where(scaled.abs() < INFINITE, scaled.clamp(-self.limit, self.limit))

    def undo(self, values: Tensor) -> Tensor:
        """Standardised values in their original units."""
        return values / self.scale + self.mean

    @torch.no_grad()
    def update(self, values: Tensor, counted: Tensor) -> None:
        """Adds the values where `counted`, which broadcasts. The merge is Chan's, for parallel variances."""
        if not (self.active and self.mean.numel()):
            return
        self._add(*self._counted(values, counted, torch.float64))

    def _counted(self, values: Tensor, counted: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The values as rows, and their weights. Both are 0 for one that is infinite or not `counted`.

        Sums of products with weights take a fraction of the time of sums over masks.
        """
        values = values.to(dtype).nan_to_num(INFINITE)
        weights = (INFINITE - values.abs()).sign_().clamp_(min=0).mul_(counted).reshape(-1, *self.mean.shape)
        return values.reshape(weights.shape) * weights, weights

    def _add(self, values: Tensor, weights: Tensor) -> None:
        values, count = values.double(), weights.sum(0).double()
        mean = values.sum(0) / count.clamp(min=1)
        variance = (values - mean).mul_(weights).square_().sum(0) / count.clamp(min=1)
        self.count += count
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.mean += share * shift
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
        # What has not varied beyond rounding is left unscaled, or its first change would look enormous.
        constant = self.variance <= (1 / INFINITE + ROUNDING * self.mean.double().abs()).square()
        self.scale.copy_(self.variance.rsqrt().masked_fill(constant, 1))


class InputNormalizer(Normalizer):
    """A Normalizer of observations. With `robust_normalization`, it follows three more rules.

    Readings far above all the rest, such as 1e6 for "no hit", stay out of the statistics. An input that is
    nearly always the same is scaled by the size of its rare changes. The tails are compressed, not clipped.
    The switch is saved with the weights, so a network that was trained without it stays without it.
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
        """Whether it compresses the tails. Images have no outliers, and are too large for more passes."""
        return self.active and self.is_robust and not self._is_image

    def forward(self, values: Tensor) -> Tensor:
        if self._is_image:
            # One dtype, and statistics as long as a row of pixels, let the CPU use its vector instructions.
            mean, scale = (each.repeat(values.shape[-2], 1) for each in (self.mean, self.scale))
            return values.to(mean.dtype, copy=True).sub_(mean).mul_(scale).clamp_(-self.limit, self.limit)
        if not self.squeezes:
            return super().forward(values)
        scaled = (values - self.mean).mul_(self.scale)
        middle = scaled.clamp(-KNEE, KNEE)
        return (middle + (scaled - middle) * self.slope).clamp_(-self.limit, self.limit)

    @torch.no_grad()
    def update(self, values: Tensor, counted: Tensor) -> None:
        if not (self.active and self.is_robust and self.mean.numel()):
            return super().update(values, counted)
        values, weights = self._counted(values, counted, torch.float32)
        near = self._are_near(values.abs()).mul_(weights) if self.squeezes else weights
        self._add(values * near, near)
        distance = (values - self.mean).abs_().mul_(weights)
        added = (distance * near).sum(0) - near.sum(0) * self.deviation
        self.deviation += added / self.count.clamp(min=1)
        self.peak.copy_(torch.cat([self.peak[None], distance]).amax(0))
        rare_size = RARE_SCALE * self.variance / self.deviation.clamp(min=1 / INFINITE)
        self.scale.copy_(self.scale.minimum(1 / rare_size).where(self.deviation > 0, self.scale))
        beyond = (self.peak * self.scale - KNEE).clamp(min=self.limit - KNEE, max=INFINITE)
        self.slope.copy_((self.limit - KNEE) / beyond)

    def _are_near(self, sizes: Tensor) -> Tensor:
        """Counts the readings' sizes, and returns 1 for those that belong in the statistics, else 0."""
        bins = sizes.clamp(0.25, 4.0 ** (BINS - 2)).log2_().div_(2).add_(1).long()
        was_near = _near_bins(self.sizes) & (self.sizes > 0)
        self.sizes.scatter_add_(0, bins, sizes.sign().long())
        near = _near_bins(self.sizes)
        # The statistics begin again where they hold readings that have turned out to be far.
        self.count.masked_fill_((was_near & ~near).any(0), 0)
        return near.float().gather(0, bins)


def _near_bins(counts: Tensor) -> Tensor:
    """Which bins `[BINS, ...]` are not outliers: those come after two empty bins, and are rare or alike."""
    used, below = (counts > 0).long(), counts.cumsum(0)
    used_from_here = used.sum(0) - used.cumsum(0) + used
    from_here = below[-1] - below + counts
    # Sentinels may be several, or straddle two bins. They are told from a signal by a wider one below them.
    is_wide = used * used.roll(1, 0) * used.roll(2, 0)
    are_narrow = (is_wide.sum(0) == is_wide.cumsum(0)) & (used.cumsum(0) - used > 1)
    is_odd = (used_from_here == 1) | are_narrow | (from_here <= RARE_SHARE * below[-1])
    after_gap = (used > 0) & (used.roll(1, 0) + used.roll(2, 0) == 0) & (below - counts >= FEWEST_NEAR)
    far_begins = after_gap & is_odd
    far_begins[:FIRST_FAR_BIN].zero_()
    return far_begins.cumsum(0) == 0


class RewardScale(nn.Module):
    """Divides rewards by their running root mean square.

    Zeros are not counted, or a rare reward would look enormous. The mean is not subtracted, since that
    would make ending an episode better or worse than the env meant.
    """

    count: Tensor
    size: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("size", torch.ones(()))

    def forward(self, rewards: Tensor) -> Tensor:
        """The scaled rewards."""
        return rewards / self.size

    @torch.no_grad()
    def update(self, rewards: Tensor, counted: Tensor) -> None:
        """Adds the rewards where `counted` to the root mean square."""
        squares = rewards.where(counted & (rewards.abs() < INFINITE), 0).double().square()
        total = self.count * self.size.double().square() + squares.sum()
        self.count += (squares > 0).sum()
        self.size.copy_((total / self.count).sqrt().where(self.count > 0, 1))


class NormalizedActivation(nn.Module):
    """An activation, after LayerNorm (Ba et al. 2016) with no parameters if that is on.

    The switch is saved with the weights, so a network that was trained without it stays without it.
    """

    layer_norm: Tensor

    def __init__(self, activation: str | None, on: bool) -> None:
        super().__init__()
        self.register_buffer("layer_norm", torch.tensor(on))
        self._activation, self.normalizes = activation, on  # reading the buffer would wait for the GPU

    @property
    def name(self) -> str:
        """The name of the activation function."""
        return self._activation or ("silu" if self.normalizes else "relu")

    def forward(self, values: Tensor) -> Tensor:
        """The activations, of values that are normalised over their last axis."""
        if self.normalizes:
            values = nn.functional.layer_norm(values, values.shape[-1:])
        return ACTIVATIONS[self.name](values)
