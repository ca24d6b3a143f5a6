"""QMIX, VDN and DQN: one Q-learner with three mixers."""

import numpy as np

from marl.algorithms.module import GroupModule
from marl.algorithms.nn.actors import QActor
from marl.algorithms.nn.mixers import Mixer, MonotonicMixer, SumMixer
from marl.algorithms.objectives.q_learning import QObjective
from marl.algorithms.replay_learner import ReplayLearner
from marl.config.algorithm_settings import DQNSettings, QMIXSettings, QSettings
from marl.rllib.algorithm import TeamAlgorithm
from marl.rllib.config import TeamConfig
from marl.sampling.batch import Batch


class QLearner(ReplayLearner):
    """Also reports the chance of a random action."""

    settings: QSettings

    def learn(self, name: str, stream: Batch[np.ndarray]) -> None:
        actor = self.module[name].actor
        actor.advantage_learning.fill_(self.settings.advantage_learning)
        super().learn(name, stream)
        self.statistics["epsilon"] = actor.epsilon(self.env_steps)


class DQNModule(GroupModule):
    """A Q-network whose values are not mixed."""

    def build_actor(self) -> QActor:
        return QActor(self.group, self.settings.architecture(), self.settings)

    def build_objective(self) -> QObjective:
        assert isinstance(self.actor, QActor)
        return QObjective(self.actor, self.group, self.build_mixer(), self.settings)

    def build_mixer(self) -> Mixer:
        """A new mixer of the agents' values."""
        return Mixer()


class VDNModule(DQNModule):
    """A Q-network whose values are summed."""

    def build_mixer(self) -> Mixer:
        return SumMixer()

    def level_share(self) -> float:
        return 1 / len(self.group.agents)


class QMIXModule(DQNModule):
    """A Q-network with the mixer that the `mixer` setting names."""

    def build_mixer(self) -> Mixer:
        if self.settings.mixer == "qmix":
            return MonotonicMixer(self.group, self.settings.architecture())
        return SumMixer() if self.settings.mixer else Mixer()

    def level_share(self) -> float:
        return {"qmix": 0, "vdn": 1 / len(self.group.agents), None: 1}[self.settings.mixer]


class DQNConfig(TeamConfig):
    """DQN's AlgorithmConfig."""

    settings_class = DQNSettings
    module_class, default_learner = DQNModule, QLearner


class VDNConfig(TeamConfig):
    """VDN's AlgorithmConfig."""

    settings_class = QSettings
    module_class, default_learner = VDNModule, QLearner


class QMIXConfig(TeamConfig):
    """QMIX's AlgorithmConfig."""

    settings_class = QMIXSettings
    module_class, default_learner = QMIXModule, QLearner


class DQN(TeamAlgorithm, name="dqn", config=DQNConfig):
    """Independent Q-learning: each agent fits its own value to the group's reward."""


class VDN(TeamAlgorithm, name="vdn", config=VDNConfig):
    """The group's value is the sum of its agents'."""


class QMIX(TeamAlgorithm, name="qmix", config=QMIXConfig):
    """The group's value is a monotonic mix of its agents', steered by the global state."""

    _settings: QMIXSettings

    @property
    def uses_state(self) -> bool:
        return self._settings.mixer == "qmix"
