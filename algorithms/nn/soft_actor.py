"""The actor of soft actor-critic."""

from typing import NamedTuple

import torch
from torch import Tensor

from marl.algorithms.nn.actors import Actor, legal_actions
from marl.algorithms.nn.distributions import FORBIDDEN, Categorical, Distribution, Hybrid, SquashedGaussian
from marl.config.architecture import Architecture
from marl.envs.specs.groups import Group
from marl.errors import ConfigError
from marl.sampling.batch import Batch


class Draw(NamedTuple):
    """A sampled action for each agent. Continuous values are reparameterised, so they carry a gradient."""

    action: Tensor  # [..., N, K, A], as a critic takes it
    log_probs: Tensor  # [..., N, K, A], of each choice's options
    entropy: Tensor  # [..., N, K], of the choices
    log_density: Tensor  # [..., N, K], of the continuous values of the agents present


class SoftActor(Actor):
    """Samples choices from a softmax, and continuous values from a squashed Gaussian."""

    _kind = "soft"
    continuous: Tensor

    def __init__(self, group: Group, architecture: Architecture) -> None:
        for agent in group.agents:
            if None in (*agent.actions.low, *agent.actions.high):
                raise ConfigError(
                    f"MASAC needs bounds on continuous actions, but those of {agent.name} have none. Give "
                    "its Box a finite `low` and `high`, or use ppo or mappo."
                )
        stds = 0 if group.is_discrete else 1  # a score for the standard deviation follows an entry's options
        super().__init__(group, architecture, more_outputs=stds * group.action_width)
        self._options, self._has_choices, self._has_values = self.shape[1], group.choices > 0, stds > 0
        self.shape = (group.action_width, self._options + stds)
        self.register_buffer("continuous", torch.tensor(group.continuous), persistent=False)

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        scores = self._action_scores(outputs)[..., : self._options]
        return scores.where(legal_actions(rows), FORBIDDEN) if self._has_choices else scores

    def distribution(self, scores: Tensor, legal: Tensor) -> Distribution:
        choices = Categorical(scores[..., : self._options], legal)
        if not self._has_values:
            return choices
        values = SquashedGaussian(scores[..., 0], scores[..., -1], self.continuous)
        return Hybrid(choices, values) if self._has_choices else values

    def encode(self, rows: Batch[Tensor]) -> Tensor:
        """The stored actions in the critic's form `[..., N, K, A]`. A waiting agent keeps its last action."""
        known = rows.get("seen", rows["present"]) & (rows["acted"] | ~rows["present"])
        return self._one_hot(rows["action"].where(known.unsqueeze(-1), 0)) * known[..., None, None]

    def draw(self, outputs: Tensor, rows: Batch[Tensor]) -> Draw:
        """Samples new actions for the agents present, by inverting the CDF at the rows' uniform `noise`."""
        noise, present = rows["noise"], rows["present"].unsqueeze(-1)
        log_probs = self.scores(outputs, rows).log_softmax(-1)
        action = (log_probs.detach().exp().cumsum(-1)[..., :-1] < noise.unsqueeze(-1)).sum(-1)
        log_density = torch.zeros_like(noise)
        if self._has_values:
            scores = self._action_scores(outputs)
            values = SquashedGaussian(scores[..., 0], scores[..., -1], self.continuous)
            drawn, log_density = values.reparameterized(torch.special.ndtri(noise))
            action, log_density = drawn.where(self.continuous, action), log_density * present
        others = self.encode(rows) if "waited" in rows else 0
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        return Draw(
            self._one_hot(action).where(present.unsqueeze(-1), others), log_probs, entropy, log_density
        )

    def _one_hot(self, action: Tensor) -> Tensor:
        options, action = torch.arange(self._options, device=action.device), action.unsqueeze(-1).float()
        return (action * (options == 0)).where(self.continuous.unsqueeze(-1), action == options)
