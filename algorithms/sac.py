"""MASAC: soft actor-critic with a critic of the whole team."""

import numpy as np

from marl.algorithms.module import GroupModule
from marl.algorithms.nn.soft_actor import SoftActor
from marl.algorithms.objectives.sac import SACObjective
from marl.algorithms.replay_learner import ReplayLearner
from marl.config.algorithm_settings import SACSettings
from marl.rllib.algorithm import TeamAlgorithm
from marl.rllib.config import TeamConfig
from marl.sampling.batch import Batch


class SACLearner(ReplayLearner):
    """Draws the loss's noise from the learner's own generator, so that a seed repeats on any device."""

    def complete(self, rows: Batch[np.ndarray]) -> Batch[np.ndarray]:
        noise = self.rng.uniform(1e-6, 1 - 1e-6, rows["action"].shape).astype(np.float32)
        return rows | {"noise": noise}


class MASACModule(GroupModule):
    """A stochastic actor, and a twin critic of the joint action."""

    def build_actor(self) -> SoftActor:
        return SoftActor(self.group, self.settings.architecture())

    def build_objective(self) -> SACObjective:
        assert isinstance(self.actor, SoftActor)
        return SACObjective(self.actor, self.group, self.settings)


class MASACConfig(TeamConfig):
    """MASAC's AlgorithmConfig."""

    settings_class = SACSettings
    module_class, default_learner = MASACModule, SACLearner


class MASAC(TeamAlgorithm, name="masac", config=MASACConfig):
    """Soft actor-critic, whose critic sees the state, every observation and every action."""
