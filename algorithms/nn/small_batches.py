"""Exploring with a plain policy in NumPy, which on a few rows takes half of torch's time.

Each of torch's operations also releases the GIL, and beside busy env threads it is slow to get back. The
functions here draw the same noise as the policies' torch code, so the actions are equal up to rounding.
"""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from marl.algorithms.nn.distributions import FORBIDDEN
from marl.algorithms.nn.encoders import Encoder
from marl.algorithms.nn.networks import SharedNetwork
from marl.algorithms.nn.normalizers import KNEE, NormalizedActivation

Sample = tuple[np.ndarray, np.ndarray]  # actions [E, N, K], and their log-probabilities [E, N]
MOST_VALUES = 2**15  # in a hidden layer, over all the rows; above this torch is quicker
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
    "elu": lambda values: np.maximum(values, np.expm1(np.minimum(values, 0))),
    "silu": lambda values: (half := values / 2) * np.tanh(half) + half,
}


class SmallBatchStep:
    """Gives what `SharedNetwork.step` gives, up to rounding. It holds views of the network's weights."""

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
        """Whether this is a network of standardised numbers alone, on the CPU, with no memory or messages."""
        if type(network) is not SharedNetwork or type(encoder := network.encoder) is not Encoder:
            return False
        is_plain = not len(encoder.cnns) and encoder.normalizer.active and network.gru is None
        has_more_layers = network.feedback is not None or network.communication is not None
        return is_plain and not has_more_layers and network.head.weight.device.type == "cpu"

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


def epsilon_greedy(
    values: np.ndarray, legal: np.ndarray, epsilon: float, temperature: float, rng: np.random.Generator
) -> np.ndarray:
    """As `QActor.choose`, for one choice."""
    if temperature:
        values = values + temperature * rng.gumbel(size=values.shape)
    explores = rng.random((*values.shape[:-1], 1)) < epsilon
    return np.where(legal, np.where(explores, rng.random(values.shape), values), -np.inf).argmax(-1)


def sample_categorical(scores: np.ndarray, legal: np.ndarray, rng: np.random.Generator) -> Sample:
    """As `Categorical.sample`."""
    scores = np.where(legal, scores, FORBIDDEN)
    actions = (scores + rng.gumbel(size=scores.shape)).argmax(-1)
    options = scores.reshape(actions.size, -1).T.copy()  # NumPy is slow along a short last axis
    options -= options.max(0)
    log_probs = options[actions.ravel(), np.arange(actions.size)] - np.log(np.exp(options).sum(0))
    return actions, log_probs.reshape(actions.shape).sum(-1)


def sample_gaussian(
    mean: np.ndarray, log_std: Tensor, continuous: Tensor, rng: np.random.Generator
) -> Sample:
    """As `Gaussian.sample`."""
    noise = rng.standard_normal(mean.shape)
    log_density = -(noise**2 + math.log(2 * math.pi)) / 2 - _view(log_std)
    return mean + noise * np.exp(_view(log_std)), (log_density * _view(continuous)).sum(-1)


def _view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()
