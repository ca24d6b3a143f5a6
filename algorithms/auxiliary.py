"""Auxiliary losses: from the actor's features and its action, predict the targets that the env feeds."""

import torch
from torch import Tensor, nn

from marl.algorithms.losses import masked_mean, mixture_loss
from marl.algorithms.nn.actors import taken_actions
from marl.algorithms.nn.encoders import Rows
from marl.algorithms.nn.normalizers import Normalizer
from marl.envs.specs.groups import Group
from marl.envs.specs.targets import spans

COMPONENTS = 4


class AuxiliaryLosses(nn.Module):
    """Targets are standardised, and a loss is per number, so weights compare whatever the units and sizes."""

    continuous: Tensor

    def __init__(self, group: Group, features: int) -> None:
        super().__init__()
        self._targets, self._spans, self._choices = group.targets, spans(group.targets), group.choices
        self.register_buffer("continuous", torch.tensor(group.continuous), persistent=False)
        self.normalizer = Normalizer(sum(each["size"] for each in group.targets.values()))
        self._widths = [
            COMPONENTS * (1 + 2 * each["size"]) if each["loss"] == "mixture" else each["size"]
            for each in group.targets.values()
        ]
        inputs = features + group.action_width * max(group.choices, 1)
        self.layers = nn.Sequential(
            nn.Linear(inputs, features), nn.ReLU(), nn.Linear(features, sum(self._widths))
        )

    def update_normalizers(self, stream: Rows) -> None:
        self.normalizer.update(stream["targets"], _known(stream))

    def forward(self, features: Tensor, rows: Rows) -> tuple[Tensor, Rows]:
        """The weighted sum, and each target's own loss."""
        action, known = taken_actions(rows), _known(rows)
        if self._choices:
            options = torch.arange(self._choices, device=action.device)
            values = action.unsqueeze(-1).where(options == 0, 0)
            action = values.where(self.continuous.unsqueeze(-1), action.unsqueeze(-1) == options).flatten(-2)
        outputs = self.layers(torch.cat([features, action.to(features.dtype)], -1)).split(self._widths, -1)
        wanted, total, parts = self.normalizer(rows["targets"].where(known, 0)), features.new_zeros(()), {}
        for (name, span), output in zip(self._spans.items(), outputs, strict=True):
            target, mask = wanted[..., span], known[..., span]
            if self._targets[name]["loss"] == "mixture":
                loss = mixture_loss(output.unflatten(-1, (COMPONENTS, -1)), target, mask)
            else:
                loss = masked_mean((output - target).square(), mask)
            total, parts[f"auxiliary_{name}"] = total + self._targets[name]["weight"] * loss, loss.detach()
        return total, parts


def _known(rows: Rows) -> Tensor:
    return (rows["acted"] & rows["present"]).unsqueeze(-1) & rows["targets"].isfinite()
