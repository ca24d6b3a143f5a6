"""A distribution for each kind of action. Shapes: N agents, K entries of an action, A options of a choice.

Runners sample in NumPy, which is quicker on small arrays, and learners score in torch. `mode` takes either
kind of array, so an exported policy chooses as a greedy runner does. One that samples takes the mode of a
`perturbed` distribution, which is a sample of the original.
"""

import math
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)
Sample = tuple[np.ndarray, np.ndarray]  # actions [E, N, K], and their log-probabilities [E, N]
FORBIDDEN = -1e30  # an illegal action's score; finite, so that 0 times it is 0


@dataclass
class Categorical(Generic[Array]):
    """Independent choices, each a softmax over its legal options."""

    scores: Array  # [..., N, K, A]
    legal: Array  # likewise

    def mode(self) -> Array:
        """The legal options with the highest scores, `[..., N, K]`."""
        return _where(self.legal, self.scores, -math.inf).argmax(-1)

    def perturbed(self: "Categorical[Tensor]") -> "Categorical[Tensor]":
        """With Gumbel noise on its scores."""
        uniform = torch.rand_like(self.scores).clamp(1e-30, 1 - 1e-7)
        return replace(self, scores=self.scores - (-uniform.log()).log())

    def sample(self: "Categorical[np.ndarray]", rng: np.random.Generator) -> Sample:
        """Draws actions by the Gumbel-max trick."""
        scores = np.where(self.legal, self.scores, FORBIDDEN)
        actions = (scores + rng.gumbel(size=scores.shape)).argmax(-1)
        options = scores.reshape(actions.size, -1).T.copy()  # NumPy is slow along a short last axis
        options -= options.max(0)
        log_probs = options[actions.ravel(), np.arange(actions.size)] - np.log(np.exp(options).sum(0))
        return actions, log_probs.reshape(actions.shape).sum(-1)

    def likelihood(self: "Categorical[Tensor]", actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `actions`, and the entropy: `[..., N]`."""
        log_probs = self.scores.where(self.legal, FORBIDDEN).log_softmax(-1)
        chosen = log_probs.gather(-1, actions.unsqueeze(-1))
        return chosen.sum((-1, -2)), -(log_probs.exp() * log_probs).sum((-1, -2))


@dataclass
class Gaussian(Generic[Array]):
    """Independent continuous values. Samples are stored as drawn; the env gets them clipped to its box."""

    mean: Array  # [..., N, K]
    log_std: Tensor  # [N or 1, K]
    continuous: Array  # [N, K]: the entries that count

    def mode(self) -> Array:
        """The means."""
        return self.mean

    def perturbed(self: "Gaussian[Tensor]") -> "Gaussian[Tensor]":
        """With a sample as its mean."""
        return replace(self, mean=self.mean + torch.randn_like(self.mean) * self.log_std.exp())

    def sample(self: "Gaussian[np.ndarray]", rng: np.random.Generator) -> Sample:
        """Draws actions as mean + std * noise."""
        log_std, noise = self.log_std.detach().numpy(), rng.standard_normal(self.mean.shape)
        log_probs = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std
        return self.mean + noise * np.exp(log_std), (log_probs * self.continuous).sum(-1)

    def likelihood(self: "Gaussian[Tensor]", actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density of `actions` `[..., N]`, and the entropy, which broadcasts to that."""
        normal = torch.distributions.Normal(self.mean, self.log_std.exp(), validate_args=False)
        log_probs = normal.log_prob(actions)
        return (log_probs * self.continuous).sum(-1), (normal.entropy() * self.continuous).sum(-1)


@dataclass
class SquashedGaussian(Generic[Array]):
    """Independent continuous values, each the tanh of a Gaussian's (Haarnoja et al. 2018, appendix C)."""

    mean: Array  # [..., N, K], before the tanh
    spread: Array  # likewise; any number, which a tanh of its own makes a log std from -5 to 1
    continuous: Array  # [N, K]: the entries that count

    def mode(self) -> Array:
        """The squashed means."""
        return _tanh(self.mean)

    def perturbed(self: "SquashedGaussian[Tensor]") -> "SquashedGaussian[Tensor]":
        """With a sample as its mean."""
        return replace(self, mean=self.mean + torch.randn_like(self.mean) * self._log_std().exp())

    def sample(self: "SquashedGaussian[np.ndarray]", rng: np.random.Generator) -> Sample:
        """Draws actions. No loss needs their log-probabilities, so those are zero."""
        drawn = self.mean + rng.standard_normal(self.mean.shape) * np.exp(self._log_std())
        return np.tanh(drawn), np.zeros(self.mean.shape[:-1])

    def reparameterized(self: "SquashedGaussian[Tensor]", noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions that standard normal `noise` gives, and each entry's log-density."""
        log_std = self._log_std()
        drawn = self.mean + noise * log_std.exp()
        log_slope = 2 * (math.log(2) - drawn - torch.nn.functional.softplus(-2 * drawn))  # of the tanh
        log_density = -(noise.square() + math.log(2 * math.pi)) / 2 - log_std - log_slope
        return drawn.tanh(), log_density * self.continuous

    def likelihood(self: "SquashedGaussian[Tensor]", actions: Tensor) -> tuple[Tensor, Tensor]:
        """Not defined: its entropy has no closed form."""
        raise NotImplementedError

    def _log_std(self) -> Array:
        return 3 * _tanh(self.spread + 0.7) - 2  # near 0 at first, where the actions are nearly uniform


@dataclass
class Hybrid(Generic[Array]):
    """Choices beside continuous values.

    As a choice, a continuous entry has one option, so it adds nothing to the log-probability or entropy.
    """

    choices: Categorical[Array]
    values: Gaussian[Array] | SquashedGaussian[Array]

    def mode(self) -> Array:
        """Each entry's own mode."""
        return _where(self.values.continuous, self.values.mode(), self.choices.mode())

    def perturbed(self: "Hybrid[Tensor]") -> "Hybrid[Tensor]":
        """With both parts perturbed."""
        return Hybrid(self.choices.perturbed(), self.values.perturbed())

    def sample(self: "Hybrid[np.ndarray]", rng: np.random.Generator) -> Sample:
        """Draws the choices, then the values."""
        choices, choice_log_probs = self.choices.sample(rng)
        values, value_log_probs = self.values.sample(rng)
        return np.where(self.values.continuous, values, choices), choice_log_probs + value_log_probs

    def likelihood(self: "Hybrid[Tensor]", actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `actions`, and the entropy, each summed over both parts."""
        discrete = self.choices.likelihood(actions.where(~self.values.continuous, 0).long())
        continuous = self.values.likelihood(actions)
        return discrete[0] + continuous[0], discrete[1] + continuous[1]


def _tanh(values: Array) -> Array:
    return values.tanh() if isinstance(values, Tensor) else np.tanh(values)


def _where(condition: Array, chosen: Array, other: Array | float) -> Array:
    if isinstance(chosen, Tensor):
        return torch.where(condition, chosen, other)
    return np.where(condition, chosen, other)
