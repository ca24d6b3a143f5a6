"""Loading weights, and keeping a copy of a network near it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.normalizers import NormalizedActivation

# Buffers that checkpoints before format 3 lack, and where 0 is as they were.
ADDED = (".layer_norm", ".level", ".advantage_learning", ".log_std_boost")


@torch.no_grad()
def load_weights(network: nn.Module, weights: Mapping[str, np.ndarray], prefix: str) -> None:
    """Copies the arrays whose names begin with `prefix` in. Raises a ValueError for one that does not fit."""
    for name, tensor in network.state_dict(prefix=prefix).items():
        if name not in weights and name.endswith(ADDED):
            tensor.zero_()
        elif name not in weights or weights[name].shape != tensor.shape:
            found = list(weights[name].shape) if name in weights else "missing"
            raise ValueError(f"{name} should have the shape {list(tensor.shape)}, but is {found}.")
        else:
            tensor.copy_(torch.tensor(weights[name]))
    _read_switches(network)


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
            for network in self._copies:
                _read_switches(network)


def _tensors(networks: list[nn.Module]) -> list[Tensor]:
    return [tensor for each in networks for tensor in each.state_dict(keep_vars=True).values()]


def _read_switches(network: nn.Module) -> None:
    for part in network.modules():
        if isinstance(part, NormalizedActivation):
            part.read_switch()
