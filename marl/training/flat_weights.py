"""A module's weights as one vector. For a small network, a call for each tensor costs more than the sums."""

import torch
from torch import Tensor, nn


class FlatWeights:
    def __init__(self, module: nn.Module) -> None:
        """The module's parameters become views of `vector`."""
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.vector = nn.Parameter(torch.cat([each.detach().flatten() for each in self._parameters]))
        parts = self.vector.data.split([each.numel() for each in self._parameters])
        self._places = [part.view(each.shape) for part, each in zip(parts, self._parameters, strict=True)]
        self._link()

    def gradient(self, loss: Tensor) -> Tensor:
        """Also left in `vector.grad`."""
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._parameters]
        self.vector.grad = torch.cat([part.flatten() for part in parts])
        self._link()  # a network may move its weights, as `flatten_parameters` does, and would stop learning
        return self.vector.grad

    def _link(self) -> None:
        for parameter, place in zip(self._parameters, self._places, strict=True):
            if parameter.data_ptr() != place.data_ptr():
                parameter.data = place.copy_(parameter.data)
