"""The actor of soft actor-critic."""

from typing import NamedTuple

import torch
from torch import Tensor

from marl.algorithms.nn.actors import Actor, Distribution, legal_actions
from marl.algorithms.nn.distributions import FORBIDDEN, Array, Categorical, Hybrid, SquashedGaussian
from marl.config.architecture import Architecture
from marl.envs.specs.groups import Group
from marl.errors import ConfigError
from marl.sampling.batch import Batch


class Draw(NamedTuple):
    """An action for each agent, through whose continuous values a gradient passes."""

    action: Tensor  # [..., N, K, A], as a critic takes it
    log_probs: Tensor  # [..., N, K, A], of each choice's options
    entropy: Tensor  # [..., N, K], of the choices
    log_density: Tensor  # [..., N, K], of the continuous values of the agents present


class SoftActor(Actor):
    """Samples choices from a softmax, and continuous values from a squashed Gaussian."""

    continuous: Tensor

    def __init__(self, group: Group, architecture: Architecture) -> None:
        for agent in group.agents:
            if None in (*agent.actions.low, *agent.actions.high):
                raise ConfigError(
                    f"MASAC needs bounds on continuous actions, but those of {agent.name} have none. Give "
                    "its Box a finite `low` and `high`, or use ppo or mappo."
                )
        spreads = 0 if group.is_discrete else 1  # an entry's last score is then its log std
        super().__init__(group, architecture, spreads * group.action_width, joint=None)
        self._options, self._has_choices, self._continuous = (
            self.shape[1],
            group.choices > 0,
            group.continuous,
        )
        self.shape = (group.action_width, self._options + spreads)
        self.register_buffer("continuous", torch.tensor(group.continuous), persistent=False)

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        scores = self._action_scores(outputs)[..., : self._options]
        return scores.where(legal_actions(rows), FORBIDDEN) if self._has_choices else scores

    def distribution(self, scores: Array, legal: Array) -> Distribution[Array]:
        choices = Categorical(scores[..., : self._options], legal)
        if not self._continuous.any():
            return choices
        continuous = self.continuous if isinstance(scores, Tensor) else self._continuous
        values = SquashedGaussian(scores[..., 0], scores[..., -1], continuous)
        return Hybrid(choices, values) if self._has_choices else values

    def encode(self, rows: Batch[Tensor]) -> Tensor:
        """The actions that were taken, or for an agent that waits its last, as a critic takes them."""
        known = rows.get("seen", rows["present"]) & (rows["acted"] | ~rows["present"])
        return self._one_hot(rows["action"].where(known.unsqueeze(-1), 0)) * known[..., None, None]

    def draw(self, outputs: Tensor, rows: Batch[Tensor]) -> Draw:
        """New actions for the agents present, from the rows' uniform `noise`."""
        noise, present = rows["noise"], rows["present"].unsqueeze(-1)
        log_probs = self.scores(outputs, rows).log_softmax(-1)
        action = (log_probs.detach().exp().cumsum(-1)[..., :-1] < noise.unsqueeze(-1)).sum(-1)
        log_density = torch.zeros_like(noise)
        if self._continuous.any():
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
