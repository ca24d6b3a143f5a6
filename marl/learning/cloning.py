"""The learner of behaviour cloning, which on-policy learners extend to start from a clone."""

from typing import Any

import numpy as np
from torch import Tensor

from marl.config.algorithm_settings import NO_INPUT
from marl.errors import ConfigError
from marl.learning.learner import TeamLearner
from marl.sampling.batch import Batch, map_columns
from marl.schema.values import scheduled

# Added to continuous actions, whose Box runs from -1 to 1. A script's are exact, so the clone's Gaussian
# would otherwise shrink until it could not explore, and its gradients would grow without bound.
ACTION_NOISE = 0.1


class CloningLearner(TeamLearner):
    """Fits the policy to the actions in `input`."""

    settings: Any

    def learn(self, name: str, stream: Batch[np.ndarray]) -> None:
        raise ConfigError(NO_INPUT)

    def recorded_clock(self, updates: int) -> int:
        return updates * self.peers * self._cloning_batch_size(0)

    def learn_recorded(self, name: str, done: int, updates: int) -> None:
        for _ in range(updates):
            self.cloning_step(name, self.recorded_batch(name))

    def cloning_step(self, name: str, batch: Batch[Tensor]) -> None:
        """Takes one gradient step on a batch of `input`."""
        self.optimizer_step(name, batch)

    def recorded_batch(self, name: str) -> Batch[Tensor]:
        """This learner's share of a batch of windows from `input`."""
        settings, group = self.settings, self.module[name].group
        length = settings.unroll_length if settings.recurrent else 1
        count = max(self._cloning_batch_size(self.env_steps) // length, 1)
        rows = self.recorded[name].sample(self.peers * count, length, self.rng, length)
        if not group.is_discrete:
            noise = self.rng.standard_normal(rows["action"].shape, np.float32)
            rows["action"] += ACTION_NOISE * noise * group.continuous
        return self.tensors(map_columns(lambda column: column[self.rank * count :][:count], rows))

    def _cloning_batch_size(self, env_steps: int) -> int:
        return int(scheduled(self.settings.train_batch_size_per_learner, env_steps))

    def _may_compile(self, name: str) -> bool:
        return not self.settings.input and super()._may_compile(name)
