"""What every objective has: auxiliary losses on the targets that the env declares, and the user's terms."""

import logging
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.actors import Actor
from marl.algorithms.nn.weights import load_weights
from marl.algorithms.objectives.auxiliary import AuxiliaryLosses
from marl.config.migrations import upgrade_weights
from marl.config.settings import Settings
from marl.envs.registry import find_callable
from marl.envs.specs.groups import Group
from marl.envs.specs.targets import predicted
from marl.errors import ConfigError
from marl.sampling.batch import Batch
from marl.schema.values import scheduled
from marl.training.optimizer import ParameterGroup

logger = logging.getLogger("marl")
LEARNER_METRICS = {"epsilon", "gamma", "lr", "replay_rows", "reuse", "skipped_updates", "total_loss"}
Loss = tuple[Tensor, dict[str, Tensor]]  # what to minimise, and statistics to report


class Objective(nn.Module):
    """The base of objectives. It adds any auxiliary losses and any `extra_loss` to an algorithm's own."""

    uses_state = False
    follows_teachers = False

    def __init__(self, group: Group, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        # In a list, or one that is a module would be trained as part of this.
        self._extra_losses = [_extra_loss(settings.extra_loss)] if settings.extra_loss else []
        if (costs := group.targets.keys() - predicted(group.targets)) and not self.follows_teachers:
            raise ConfigError(
                f"Only ppo and mappo learn from a teacher's cost, as auxiliary_targets.{min(costs)} is."
            )
        if settings.network.feedback and not settings.auxiliary_loss_coeff:
            raise ConfigError(
                "model_config.feedback needs an auxiliary_loss_coeff above 0, to learn to predict."
            )
        self.auxiliary = AuxiliaryLosses(group, settings.architecture()) if predicted(group.targets) else None
        self._has_added_extras = False

    def loss(self, actor: Any, rows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """What to minimise on windows of a stream, and metrics. It ends by calling `with_extras`."""
        raise NotImplementedError

    def parameter_groups(self, actor: Any) -> list[ParameterGroup]:
        """The parameters that need their own optimiser, learning rate or gradient clip.

        The learner calls it once. All other parameters of the actor and the objective share one Adam, with
        the run's `lr` and `grad_clip`.
        """
        return []

    def checked_loss(self, actor: Actor, rows: Batch[Tensor], env_steps: int) -> Loss:
        """`loss`, or a ConfigError if a user's own has the wrong form or drops terms that were asked for."""
        if self.auxiliary:
            self.auxiliary.predict = actor.network.predictions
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
        weights = upgrade_weights(weights, {})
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
