"""Normalisation of inputs, rewards and hidden layers. Its state is in buffers, which go with the weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

INFINITE = 1e30  # some envs write float32's largest value for it
ROUNDING = 2e-7  # of a float32, as a share of its size
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "elu": nn.functional.elu,
    "silu": nn.functional.silu,
}


class Normalizer(nn.Module):
    """Standardises by the statistics of all that `update` has seen; unless `active`, it only scales.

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
        counted = counted.expand_as(values).reshape(-1, *self.mean.shape)
        values = values.reshape(counted.shape).double()
        counted = counted & (values.abs() < INFINITE)
        count = counted.sum(0)
        mean = values.where(counted, 0).sum(0) / count.clamp(min=1)
        variance = (values - mean).where(counted, 0).square().sum(0) / count.clamp(min=1)
        self.count += count
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.mean += share * shift
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
        # What has not varied beyond rounding is left unscaled, or its first change would look enormous.
        constant = self.variance <= (1 / INFINITE + ROUNDING * self.mean.double().abs()).square()
        self.scale.copy_(self.variance.rsqrt().masked_fill(constant, 1))


class RewardScale(nn.Module):
    """Brings a typical reward to size 1.

    Zeros are not counted, or a rare reward would look enormous. The mean stays in: moving it would make
    ending an episode better or worse than the env meant.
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

    The switch is saved with the weights, so those that were trained without it act as they did.
    """

    layer_norm: Tensor

    def __init__(self, activation: str | None, on: bool) -> None:
        super().__init__()
        self.register_buffer("layer_norm", torch.tensor(on))
        self._activation, self.normalizes = activation, on  # reading the buffer would wait for the GPU

    @property
    def name(self) -> str:
        """The activation's."""
        return self._activation or ("silu" if self.normalizes else "relu")

    def forward(self, values: Tensor) -> Tensor:
        """The activations, of values that are normalised over their last axis."""
        if self.normalizes:
            values = nn.functional.layer_norm(values, values.shape[-1:])
        return ACTIVATIONS[self.name](values)
