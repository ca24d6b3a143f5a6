"""What every objective has: auxiliary losses on the targets that the env declares, and the user's terms."""

import logging
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.losses import masked_mean, mixture_loss
from marl.algorithms.nn.actors import Actor, taken_actions
from marl.algorithms.nn.normalizers import Normalizer
from marl.algorithms.nn.weights import load_weights
from marl.config.settings import Settings
from marl.envs.registry import find_callable
from marl.envs.specs.groups import Group
from marl.envs.specs.targets import spans
from marl.errors import ConfigError
from marl.sampling.batch import Batch
from marl.schema.values import scheduled

logger = logging.getLogger("marl")
MIXTURE_COMPONENTS = 4
LEARNER_METRICS = {"epsilon", "gamma", "lr", "replay_rows", "reuse", "skipped_updates", "total_loss"}
Loss = tuple[Tensor, dict[str, Tensor]]  # what to minimise, and statistics to report


class Objective(nn.Module):
    """The base of objectives. It adds any auxiliary losses and any `extra_loss` to an algorithm's own."""

    uses_state = False
    added_size = 0  # of its last parameters, which checkpoints before format 3 lack

    def __init__(self, group: Group, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        # In a list, or one that is a module would be trained as part of this.
        self._extra_losses = [_extra_loss(settings.extra_loss)] if settings.extra_loss else []
        self.auxiliary = AuxiliaryLosses(group, settings.network.fcnet_hiddens[-1]) if group.targets else None
        self._has_added_extras = False

    def loss(self, actor: Any, rows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """What to minimise on windows of a stream, and metrics. It ends by calling `with_extras`."""
        raise NotImplementedError

    def checked_loss(self, actor: Actor, rows: Batch[Tensor], env_steps: int) -> Loss:
        """`loss`, or a ConfigError if a user's own has the wrong form or drops terms that were asked for."""
        result, name = self.loss(actor, rows, env_steps), f"{type(self).__name__}.loss"
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise ConfigError(f"{name} must return the loss and a dict of metrics.")
        if taken := LEARNER_METRICS & result[1].keys():
            raise ConfigError(f"The learner reports {min(taken)!r} itself. Give your metric another name.")
        predicts = self.auxiliary and self.settings.auxiliary_loss_coeff
        if (self._extra_losses or predicts) and not self._has_added_extras:
            wanted = "extra_loss" if self._extra_losses else "the env's targets (auxiliary_loss_coeff)"
            raise ConfigError(
                f"{name} leaves out {wanted}. End it with: return self.with_extras((loss, metrics), outputs, "
                "features, rows, env_steps)"
            )
        return result

    def acting(self, actor: Actor) -> nn.Module:
        """The network whose weights the runners get."""
        return actor

    def load(self, actor: Actor, weights: Mapping[str, np.ndarray]) -> None:
        """Takes its part of a module's state, if that has one. `actor` has just taken its own."""
        stored = {key.split(".")[1] for key in weights if key.startswith("objective.")}
        for name, part in self.named_children():
            if name in stored:
                load_weights(part, weights, f"objective.{name}.")
        own = {name: torch.tensor(weights[f"objective.{name}"]) for name in stored & self.state_dict().keys()}
        self.load_state_dict(own, strict=False)

    def with_extras(
        self, own: Loss, outputs: Tensor, features: Tensor, rows: Batch[Tensor], env_steps: int
    ) -> Loss:
        """A loss with its auxiliary and extra terms. `actor.network.with_features` gives the two tensors."""
        (loss, statistics), self._has_added_extras = own, True
        if self.auxiliary and (coeff := scheduled(self.settings.auxiliary_loss_coeff, env_steps)):
            extra, parts = self.auxiliary(features, rows)
            loss, statistics = loss + coeff * extra, statistics | parts
        for function in self._extra_losses:
            terms = _checked_terms(function(outputs, rows | {"features": features}), statistics)
            loss = loss + sum(term for term in terms.values() if term.requires_grad)
            statistics = statistics | {name: term.detach() for name, term in terms.items()}
        return loss, statistics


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


def _extra_loss(source: str | Callable[..., object]) -> Callable[..., object]:
    found = find_callable(source, "extra_loss")
    if isinstance(found, type):
        raise ConfigError(f"extra_loss is a function of (outputs, rows), not the class {found.__name__}.")
    if isinstance(found, nn.Module) and any(each.requires_grad for each in found.parameters()):
        logger.warning("The parameters of extra_loss are not trained. Those of your own objective would be.")
    return found


def _checked_terms(terms: object, taken: Container[str]) -> Mapping[str, Tensor]:
    if not isinstance(terms, Mapping):
        raise ConfigError(f"extra_loss must return a dict of named terms, not a {type(terms).__name__}.")
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.ndim:
            raise ConfigError(f"extra_loss: {name!r} must be a tensor of one number, such as a mean.")
        if name in taken:
            raise ConfigError(f"extra_loss: the algorithm reports {name!r} itself. Choose another name.")
    return terms


def _known(rows: Batch[Tensor]) -> Tensor:
    return (rows["acted"] & rows["present"]).unsqueeze(-1) & rows["targets"].isfinite()
