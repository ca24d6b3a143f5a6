"""Loading weights, and keeping a copy of a network near it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.normalizers import NormalizedActivation
from marl.devices.transfer import all_to_device

# Buffers that older checkpoints lack, and where 0 is as they were.
ADDED = (".layer_norm", ".level", ".advantage_learning", ".log_std_boost", ".met_masks")


@torch.no_grad()
def load_weights(network: nn.Module, weights: Mapping[str, np.ndarray], prefix: str) -> None:
    """Copies the arrays whose names begin with `prefix` in. Raises a ValueError for one that does not fit."""
    own, given = network.state_dict(prefix=prefix), {}
    for name, tensor in own.items():
        if name not in weights and name.endswith(ADDED):
            given[name] = torch.zeros(tensor.shape, dtype=tensor.dtype)
        elif name not in weights or weights[name].shape != tensor.shape:
            found = list(weights[name].shape) if name in weights else "missing"
            raise ValueError(f"{name} should have the shape {list(tensor.shape)}, but is {found}.")
        else:
            given[name] = torch.tensor(weights[name])
    if targets := list(own.values()):
        for tensor, values in zip(targets, all_to_device([*given.values()], targets[0].device), strict=True):
            tensor.copy_(values)
    for name, part in network.named_modules(prefix=prefix.removesuffix(".")):
        if isinstance(part, NormalizedActivation):
            part.normalizes = bool(given[f"{name}.layer_norm".lstrip(".")])


class Follower:
    """Moves `copies` towards the `originals`, with their normalisers."""

    def __init__(self, originals: list[nn.Module], copies: list[nn.Module]) -> None:
        self._originals, self._copies = originals, copies
        self._floats: list[list[Tensor]] = []

    @torch.no_grad()
    def move(self, share: float) -> None:
        """Goes this share of the way."""
        if not self._floats:  # not in the constructor: moving to a device replaces the buffers
            sides = (_tensors(self._copies), _tensors(self._originals))
            self._floats = [[each for each in side if each.is_floating_point()] for side in sides]
        copies, originals = self._floats
        torch._foreach_lerp_(copies, originals, share)
        if share == 1:
            for copy, original in zip(_tensors(self._copies), _tensors(self._originals), strict=True):
                if not copy.is_floating_point():
                    copy.copy_(original)
            for mine, theirs in zip(_activations(self._copies), _activations(self._originals), strict=True):
                mine.normalizes = theirs.normalizes


def _tensors(networks: list[nn.Module]) -> list[Tensor]:
    return [tensor for each in networks for tensor in each.state_dict(keep_vars=True).values()]


def _activations(networks: list[nn.Module]) -> list[NormalizedActivation]:
    return [part for each in networks for part in each.modules() if isinstance(part, NormalizedActivation)]
