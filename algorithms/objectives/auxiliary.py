"""The losses on what an env asks the actor's network to predict."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from marl.algorithms.losses import masked_mean, mixture_loss
from marl.algorithms.nn.actors import taken_actions
from marl.algorithms.nn.normalizers import Normalizer
from marl.config.architecture import Architecture
from marl.envs.specs.groups import Group
from marl.envs.specs.targets import predicted, spans
from marl.sampling.batch import Batch

MIXTURE_COMPONENTS = 4


class AuxiliaryLosses(nn.Module):
    """Predicts the env's targets from the actor's features and its action.

    Targets are standardised and each loss is a mean, so their weights do not depend on units or sizes.
    """

    continuous: Tensor
    predict: Callable[[Tensor], Tensor]  # the actor's own predictions, which it feeds back, from its features

    def __init__(self, group: Group, architecture: Architecture) -> None:
        super().__init__()
        self._targets, self._choices = predicted(group.targets), group.choices
        self._spans = {name: span for name, span in spans(group.targets).items() if name in self._targets}
        features, self._fed_back = architecture["fcnet_hiddens"][-1], architecture.get("feedback") or []
        self.register_buffer("continuous", torch.tensor(group.continuous), persistent=False)
        self.normalizer = Normalizer(sum(each["size"] for each in group.targets.values()))
        self._widths = [
            MIXTURE_COMPONENTS * (1 + 2 * each["size"]) if each["loss"] == "mixture" else each["size"]
            for each in self._targets.values()
        ]
        inputs, outputs = features + group.action_width * max(group.choices, 1), sum(self._widths)
        self.layers = nn.Sequential(nn.Linear(inputs, features), nn.ReLU(), nn.Linear(features, outputs))

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        """Updates the targets' statistics from newly sampled rows."""
        self.normalizer.update(stream["targets"], _known(stream))

    def forward(self, features: Tensor, rows: Batch[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum of the targets' losses, and each one's own loss as a metric."""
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
        if self._fed_back:
            wanted, mask = (
                torch.cat([each[..., self._spans[name]] for name in self._fed_back], -1)
                for each in (targets, known)
            )
            loss = masked_mean((self.predict(features) - wanted).square(), mask)
            total, parts["feedback_loss"] = total + loss, loss.detach()
        return total, parts


def _known(rows: Batch[Tensor]) -> Tensor:
    return (rows["acted"] & rows["present"]).unsqueeze(-1) & rows["targets"].isfinite()
