"""One group's networks: its actor, and the objective that trains it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.actors import Actor, QActor
from marl.algorithms.nn.attention import Communication
from marl.algorithms.nn.weights import load_weights
from marl.algorithms.objectives.base import Objective
from marl.algorithms.restoring import blank_actor, restore_actor
from marl.algorithms.widening import Widening
from marl.devices.transfer import all_to_host
from marl.envs.specs.groups import Group
from marl.errors import ConfigError
from marl.learning.fine_tuning import TunedPerception
from marl.learning.parts import Parts
from marl.sampling.acting import Policy
from marl.sampling.batch import Batch


class GroupModule(nn.Module):
    """A group's actor and, unless `inference_only`, the objective that trains it."""

    # For the runners and the trainer, which are below this package and cannot import it.
    restore_actor, blank_actor, widening = staticmethod(restore_actor), staticmethod(blank_actor), Widening

    def __init__(self, group: Group, settings: Any, parts: Parts, inference_only: bool) -> None:
        nn.Module.__init__(self)
        self.group, self.settings, self.parts = group, settings, parts
        try:
            self.actor = self._new_actor()
            self.objective = None if inference_only else parts.objective(self.actor, group, settings)
        except AttributeError as error:  # RLlib would take it for an old kind of module, and hide it
            raise ConfigError(f"A network could not be built: {error}") from error
        tunes = settings.fine_tunes and not inference_only  # runners give their own model its weights
        self.perception = TunedPerception(group, settings) if tunes else None
        if not isinstance(self.objective, Objective | None):
            raise ConfigError("An algorithm's objective must extend one of those in marl.algorithms.parts.")

    def actor_with(self, weights: Mapping[str, np.ndarray]) -> Policy:
        """Another actor of this group, with other weights."""
        with torch.random.fork_rng([]):  # in local mode the generator is the learner's too
            actor = self._new_actor()
        load_weights(actor, weights, "actor.")
        return actor.to(self.actor.met_masks.device)

    def trained_names(self) -> list[str]:
        """The names of the parameters that take a gradient."""
        return [name for name, each in self.named_parameters() if each.requires_grad]

    def get_state(self, *_: object, inference_only: bool = False, **__: object) -> dict[str, np.ndarray]:
        """Its weights as arrays. With `inference_only`, just those that runners act with."""
        acting = self.actor if self.objective is None else self.objective.acting(self.actor)
        tensors = acting.state_dict(prefix="actor.") if inference_only else self.state_dict()
        if inference_only and self.perception:
            tensors |= self.perception.state_dict(prefix="perception.")
        fetched = all_to_host(list(tensors.values()))
        return {name: tensor.numpy().copy() for name, tensor in zip(tensors, fetched, strict=True)}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        """Loads a whole state, or an actor's alone."""
        try:
            load_weights(self.actor, state, "actor.")
            if self.objective is not None:
                self.objective.load(self.actor, state)
            if self.perception:
                self.perception.load(state)
        except ValueError as error:
            raise ConfigError(f"The weights of {self.group.name!r} do not fit. {error}") from None

    def _new_actor(self) -> Policy:
        actor = self.parts.actor(self.group, self.settings.architecture())
        if self.settings.communication and not any(isinstance(p, Communication) for p in actor.modules()):
            raise ConfigError(
                f"communication={self.settings.communication} is part of marl's own networks, and the policy "
                f"{type(actor).__name__} has none of them. Remove `communication`, or extend QActor, "
                "StochasticActor or SoftActor."
            )
        actor.settings = self.settings
        return actor

    def infer(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        """The actor's scores `[B, N, K * A]` for `obs` `[B, N, D]`.

        `batch` may also hold a stream's other fields. Action values are in the env's own units of reward.
        """
        group, obs = self.group, batch["obs"]
        shape = obs.shape[:2]
        defaults: Batch[Tensor] = {
            "pixels": obs.new_zeros(*shape, group.image_bytes, dtype=torch.uint8),
            "present": obs.new_ones(shape, dtype=torch.bool),
            "action_mask": torch.tensor(group.real_actions, device=obs.device),
            "memory": batch.get("state_in", obs.new_zeros(*shape, self.actor.memory_size)),
        }
        rows = defaults | batch
        if not isinstance(self.actor, Actor):  # a user's policy may have no scores
            decision = self.actor.act(rows, rows["memory"], None)
            return {"actions": decision.actions, "state_out": decision.memory}
        outputs, memory = self.actor.network.step(rows)
        scores = self.actor.scores(outputs, rows).flatten(2)
        if isinstance(self.actor, QActor):
            offset_share = {None: 1, "vdn": 1 / len(group.agents)}.get(self.settings.chosen_mixer, 0)
            scores = self.actor.true_values(scores, offset_share)
        return {"action_dist_inputs": scores, "state_out": memory}
