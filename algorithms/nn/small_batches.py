"""A plain network's acting step in NumPy.

On a few rows torch's own cost is most of a step, and each of its operations gives up the GIL.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from marl.algorithms.nn.encoders import Encoder
from marl.algorithms.nn.networks import SharedNetwork
from marl.algorithms.nn.normalizers import KNEE, NormalizedActivation

MOST_VALUES = 2**13  # in a hidden layer, over all the rows; above this torch is quicker
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
    "elu": lambda values: np.maximum(values, np.expm1(np.minimum(values, 0))),
    "silu": lambda values: (half := values / 2) * np.tanh(half) + half,
}


class SmallBatchStep:
    """Gives what `SharedNetwork.step` gives, up to rounding. It reads the network's own memory."""

    def __init__(self, network: nn.Module) -> None:
        assert isinstance(network, SharedNetwork) and isinstance(network.encoder, Encoder)
        self._normalizer = normalizer = network.encoder.normalizer
        self._mean, self._scale, self._slope = map(
            _view, (normalizer.mean, normalizer.scale, normalizer.slope)
        )
        linears = [
            network.first,
            *(each for each in network.rest if isinstance(each, nn.Linear)),
            network.head,
        ]
        self._layers = [(_view(each.weight).T, _view(each.bias)) for each in linears]
        self._activations = [each for each in network.rest if isinstance(each, NormalizedActivation)]
        self._identity, self._head = _view(network.identity), network.head.weight
        self._address = self._head.data_ptr()
        self._most_rows = MOST_VALUES // max(each.out_features for each in linears)

    @staticmethod
    def suits(network: nn.Module) -> bool:
        """Whether this is a network of standardised numbers alone, on the CPU, with no memory."""
        if type(network) is not SharedNetwork or type(encoder := network.encoder) is not Encoder:
            return False
        is_plain = not len(encoder.cnns) and encoder.normalizer.active and network.gru is None
        return is_plain and network.feedback is None and network.head.weight.device.type == "cpu"

    def takes(self, present: np.ndarray) -> bool:
        """Whether the batch is small, and the weights are still where they were."""
        return present.size <= self._most_rows and self._head.data_ptr() == self._address

    def __call__(self, obs: np.ndarray, present: np.ndarray) -> np.ndarray:
        scaled = (obs[..., : self._mean.shape[-1]] - self._mean) * self._scale
        if self._normalizer.squeezes:
            middle = np.minimum(np.maximum(scaled, -KNEE), KNEE)
            scaled = middle + (scaled - middle) * self._slope
        values = np.minimum(np.maximum(scaled, -self._normalizer.limit), self._normalizer.limit)
        values[~present] = 0
        weight, bias = self._layers[0]
        values = (values @ weight + (bias + self._identity)).reshape(present.size, -1)
        for activation, (weight, bias) in zip(self._activations, self._layers[1:], strict=True):
            if activation.normalizes:
                values -= np.add.reduce(values, 1, keepdims=True) / values.shape[1]
                values /= np.sqrt(np.vecdot(values, values) / values.shape[1] + 1e-5)[:, None]
            values = ACTIVATIONS[activation.name](values) @ weight + bias
        return values.reshape(*present.shape, -1)


def _view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()
