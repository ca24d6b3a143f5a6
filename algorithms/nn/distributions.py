"""A distribution for each kind of action. Shapes: N agents, K entries of an action, A options of a choice.

They differ from torch's in two ways: they take masks and padding, and they draw their noise from a
`NoiseGenerator`, so that a seed gives the same actions on any device.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from marl.sampling.acting import NoiseGenerator

Sample = tuple[Tensor, Tensor]  # actions [..., N, K], and their log-probabilities [..., N]
FORBIDDEN = -1e30  # an illegal action's score; finite, so that 0 times it is 0


def masked_argmax(scores: Tensor, legal: Tensor) -> Tensor:
    """The index of the highest of the `legal` scores, along the last axis."""
    return scores.where(legal, -math.inf).max(-1).indices  # on a short axis, quicker than argmax


@dataclass
class Categorical:
    """Independent choices, each a softmax over its legal options."""

    scores: Tensor  # [..., N, K, A]
    legal: Tensor  # [..., N, K, A]

    def mode(self) -> Tensor:
        """The legal options with the highest scores, `[..., N, K]`."""
        return masked_argmax(self.scores, self.legal)

    def sample(self, generator: NoiseGenerator) -> Sample:
        """Draws actions by the Gumbel-max trick."""
        log_probs = self._log_probs()
        actions = (log_probs + generator.gumbel(log_probs)).argmax(-1, keepdim=True)
        return actions.squeeze(-1), log_probs.gather(-1, actions).sum((-1, -2))

    def likelihood(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `actions`, and the entropy, both `[..., N]`."""
        log_probs = self._log_probs()
        chosen = log_probs.gather(-1, actions.unsqueeze(-1))
        return chosen.sum((-1, -2)), -(log_probs.exp() * log_probs).sum((-1, -2))

    def _log_probs(self) -> Tensor:
        return self.scores.where(self.legal, FORBIDDEN).log_softmax(-1)


@dataclass
class Gaussian:
    """Independent continuous values. Samples are stored as drawn; the env gets them clipped to its box."""

    mean: Tensor  # [..., N, K]
    log_std: Tensor  # [N or 1, K]
    continuous: Tensor  # [N, K]: which entries are continuous values, and not choices or padding

    def mode(self) -> Tensor:
        """The means."""
        return self.mean

    def sample(self, generator: NoiseGenerator) -> Sample:
        """Draws actions as mean + std * noise."""
        noise = generator.normal(self.mean)
        log_density = _normal_log_density(noise, self.log_std)
        return self.mean + noise * self.log_std.exp(), (log_density * self.continuous).sum(-1)

    def likelihood(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density of `actions` `[..., N]`, and the entropy, which broadcasts to that shape."""
        normal = torch.distributions.Normal(self.mean, self.log_std.exp(), validate_args=False)
        log_probs = normal.log_prob(actions)
        return (log_probs * self.continuous).sum(-1), (normal.entropy() * self.continuous).sum(-1)


@dataclass
class SquashedGaussian:
    """Independent continuous values, each the tanh of a Gaussian's (Haarnoja et al. 2018, appendix C)."""

    mean: Tensor  # [..., N, K], before the tanh
    raw_std: Tensor  # [..., N, K]: any number, which is squashed into a log standard deviation from -5 to 1
    continuous: Tensor  # [N, K]: which entries are continuous values, and not choices or padding

    def mode(self) -> Tensor:
        """The squashed means."""
        return self.mean.tanh()

    def sample(self, generator: NoiseGenerator) -> Sample:
        """Draws actions. No loss needs their log-probabilities, so those are zero."""
        drawn = self.mean + generator.normal(self.mean) * self._log_std().exp()
        return drawn.tanh(), torch.zeros_like(drawn[..., 0])

    def reparameterized(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions that standard normal `noise` gives, and each entry's log-density."""
        log_std = self._log_std()
        drawn = self.mean + noise * log_std.exp()
        log_slope = 2 * (math.log(2) - drawn - torch.nn.functional.softplus(-2 * drawn))  # of the tanh
        return drawn.tanh(), (_normal_log_density(noise, log_std) - log_slope) * self.continuous

    def likelihood(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Not defined, since the entropy has no closed form."""
        raise NotImplementedError

    def _log_std(self) -> Tensor:
        return 3 * (self.raw_std + 0.7).tanh() - 2  # near 0 at first, where the actions are nearly uniform


@dataclass
class Hybrid:
    """An action that has both choices and continuous values.

    As a choice, a continuous entry has one option, so it adds nothing to the log-probability or entropy.
    """

    choices: Categorical
    values: Gaussian | SquashedGaussian

    def mode(self) -> Tensor:
        """Each entry's own mode."""
        return self.values.mode().where(self.values.continuous, self.choices.mode())

    def sample(self, generator: NoiseGenerator) -> Sample:
        """Draws the choices, then the values."""
        choices, choice_log_probs = self.choices.sample(generator)
        values, value_log_probs = self.values.sample(generator)
        return values.where(self.values.continuous, choices), choice_log_probs + value_log_probs

    def likelihood(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `actions`, and the entropy, each summed over both parts."""
        discrete = self.choices.likelihood(actions.where(~self.values.continuous, 0).long())
        continuous = self.values.likelihood(actions)
        return discrete[0] + continuous[0], discrete[1] + continuous[1]


Distribution = Categorical | Gaussian | SquashedGaussian | Hybrid


def _normal_log_density(noise: Tensor, log_std: Tensor) -> Tensor:
    """log N(x; mean, std) at x = mean + std * noise."""
    return -(noise.square() + math.log(2 * math.pi)) / 2 - log_std
