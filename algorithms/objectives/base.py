"""What every objective has: auxiliary losses, on the targets that the env declares."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.losses import masked_mean, mixture_loss
from marl.algorithms.nn.actors import Actor, taken_actions
from marl.algorithms.nn.normalizers import Normalizer
from marl.algorithms.nn.weights import load_weights
from marl.config.settings import Settings
from marl.envs.specs.groups import Group
from marl.envs.specs.targets import spans
from marl.sampling.batch import Batch
from marl.schema.values import scheduled

MIXTURE_COMPONENTS = 4
Loss = tuple[Tensor, dict[str, Tensor]]  # what to minimise, and statistics to report


class Objective(nn.Module):
    """The base of objectives. It adds the env's auxiliary losses, if there are any, to an algorithm's own."""

    added_size = 0  # of its last parameters, which checkpoints before format 3 lack

    def __init__(self, group: Group, settings: Settings) -> None:
        super().__init__()
        self._auxiliary_coeff = settings.auxiliary_loss_coeff
        self.auxiliary = AuxiliaryLosses(group, settings.network.fcnet_hiddens[-1]) if group.targets else None

    def acting(self, actor: Actor) -> nn.Module:
        """The network whose weights the runners get."""
        return actor

    def load(self, actor: Actor, weights: Mapping[str, np.ndarray]) -> None:
        """Takes its part of a module's state, if that has one. `actor` has just taken its own."""
        for name, part in self.named_children():
            if any(key.startswith(f"objective.{name}.") for key in weights):
                load_weights(part, weights, f"objective.{name}.")

    def _with_auxiliary(self, own: Loss, features: Tensor, rows: Batch[Tensor], env_steps: int) -> Loss:
        coeff = scheduled(self._auxiliary_coeff, env_steps)
        if self.auxiliary is None or not coeff:
            return own
        loss, statistics = own
        extra, parts = self.auxiliary(features, rows)
        return loss + coeff * extra, statistics | parts


class AuxiliaryLosses(nn.Module):
    """Predicts the env's targets from the actor's features and its action.

    Targets are standardised, and a loss is per number, so weights compare whatever the units and sizes.
    """

    continuous: Tensor

    def __init__(self, group: Group, features: int) -> None:
        super().__init__()
        self._targets, self._spans, self._choices = group.targets, spans(group.targets), group.choices
        self.register_buffer("continuous", torch.tensor(group.continuous), persistent=False)
        self.normalizer = Normalizer(sum(each["size"] for each in group.targets.values()))
        self._widths = [
            MIXTURE_COMPONENTS * (1 + 2 * each["size"]) if each["loss"] == "mixture" else each["size"]
            for each in group.targets.values()
        ]
        inputs, outputs = features + group.action_width * max(group.choices, 1), sum(self._widths)
        self.layers = nn.Sequential(nn.Linear(inputs, features), nn.ReLU(), nn.Linear(features, outputs))

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        """Updates the targets' statistics from newly sampled rows."""
        self.normalizer.update(stream["targets"], _known(stream))

    def forward(self, features: Tensor, rows: Batch[Tensor]) -> Loss:
        """The weighted sum, and each target's own loss."""
        action, known = taken_actions(rows), _known(rows)
        if self._choices:  # one-hot; a continuous value takes the place of the first option
            options = torch.arange(self._choices, device=action.device)
            values = action.unsqueeze(-1).where(options == 0, 0)
            action = values.where(self.continuous.unsqueeze(-1), action.unsqueeze(-1) == options).flatten(-2)
        outputs = self.layers(torch.cat([features, action.to(features.dtype)], -1)).split(self._widths, -1)
        targets = self.normalizer(rows["targets"].where(known, 0))
        total, parts = features.new_zeros(()), {}
        for (name, span), output in zip(self._spans.items(), outputs, strict=True):
            target, mask = targets[..., span], known[..., span]
            if self._targets[name]["loss"] == "mixture":
                loss = mixture_loss(output.unflatten(-1, (MIXTURE_COMPONENTS, -1)), target, mask)
            else:
                loss = masked_mean((output - target).square(), mask)
            total = total + self._targets[name]["weight"] * loss
            parts[f"auxiliary_{name}"] = loss.detach()
        return total, parts


def _known(rows: Batch[Tensor]) -> Tensor:
    return (rows["acted"] & rows["present"]).unsqueeze(-1) & rows["targets"].isfinite()
