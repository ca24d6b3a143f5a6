"""The base of the algorithms' RLModules."""

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.util import log_once
from torch import Tensor

from marl.algorithms.nn.actors import Actor, QActor
from marl.algorithms.nn.weights import load_weights
from marl.algorithms.objectives.base import Objective
from marl.algorithms.restoring import restore_actor
from marl.envs.specs.groups import Group
from marl.sampling.batch import Batch

# RLModule's constructor warns of its own use of a deprecated class, once a process. This marks it as given.
log_once("RLModule(config=[RLModuleConfig object])")


class GroupModule(TorchRLModule):
    """A group's RLModule: an actor, and on a learner the objective that trains it."""

    restore_actor = staticmethod(restore_actor)  # for runners, which may not import the algorithms

    @staticmethod
    def spaces(group: Group) -> dict[str, spaces.Space]:
        """The spaces of the group's padded arrays, as arguments of an RLModuleSpec."""
        observed = spaces.Box(-np.inf, np.inf, (len(group.agents), group.obs_size))
        shape = (len(group.agents), group.action_width)
        counts = np.full(shape, group.choices)
        acted = spaces.MultiDiscrete(counts) if group.is_discrete else spaces.Box(-1, 1, shape)
        return {"observation_space": observed, "action_space": acted}

    def setup(self) -> None:
        self.group, self.settings = self.model_config["group"], self.model_config["settings"]
        self.actor = self.build_actor()
        self.objective = None if self.inference_only else self.build_objective()

    def build_actor(self) -> Actor:
        """A new actor for `self.group`."""
        raise NotImplementedError

    def build_objective(self) -> Objective:
        """A new objective for `self.actor`."""
        raise NotImplementedError

    def level_share(self) -> float:
        """How much of a Q-actor's `level` belongs to one agent's values."""
        return 1.0

    def get_state(self, *_: object, inference_only: bool = False, **__: object) -> dict[str, np.ndarray]:
        acting = self.actor if self.objective is None else self.objective.acting(self.actor)
        tensors = acting.state_dict(prefix="actor.") if inference_only else self.state_dict()
        return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        """Loads a whole state, or an actor's alone."""
        load_weights(self.actor, state, "actor.")
        if self.objective is not None:
            self.objective.load(self.actor, state)

    def _forward(self, batch: Batch[Tensor], **_: object) -> dict[str, Tensor]:
        """For RLlib's `forward_inference`: scores `[B, N, K * A]` for `obs` `[B, N, D]`.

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
        outputs, memory = self.actor.network.step(rows)
        scores = self.actor.scores(outputs, rows).flatten(2)
        if isinstance(self.actor, QActor):
            scores = self.actor.true_values(scores, self.level_share())
        return {"action_dist_inputs": scores, "state_out": memory}
