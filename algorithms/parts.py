"""What an algorithm of your own is made from. docs/extending.md shows how."""

from marl.algorithms.losses import clipped_policy_loss, lambda_returns, masked_mean, td_loss
from marl.algorithms.module import GroupModule
from marl.algorithms.nn.actors import QActor, StochasticActor
from marl.algorithms.nn.networks import SharedNetwork
from marl.algorithms.nn.soft_actor import SoftActor
from marl.algorithms.objectives.base import Objective
from marl.algorithms.objectives.cloning import CloningObjective
from marl.algorithms.objectives.ppo import MAPPOObjective, PPOObjective
from marl.algorithms.objectives.q_learning import QObjective
from marl.algorithms.objectives.sac import SACObjective
from marl.algorithms.off_policy import OffPolicyLearner
from marl.algorithms.on_policy import OnPolicyLearner
from marl.config.algorithm_settings import (
    BCSettings,
    DQNSettings,
    PPOSettings,
    QMIXSettings,
    QSettings,
    SACSettings,
)
from marl.learning.cloning import CloningLearner
from marl.learning.optimizer import ParameterGroup
from marl.learning.parts import Parts
from marl.sampling.acting import Decision, NoiseGenerator, Policy

__all__ = [
    "DQNSettings",
    "Decision",
    "MAPPOObjective",
    "NoiseGenerator",
    "Objective",
    "OffPolicyLearner",
    "OnPolicyLearner",
    "PPOObjective",
    "PPOSettings",
    "ParameterGroup",
    "Policy",
    "QActor",
    "QMIXSettings",
    "QObjective",
    "QSettings",
    "SACObjective",
    "SACSettings",
    "SharedNetwork",
    "SoftActor",
    "StochasticActor",
    "clipped_policy_loss",
    "lambda_returns",
    "masked_mean",
    "td_loss",
]

# marl's own algorithms. The command line runs them from here, without importing RLlib.
BUILT_IN = {
    "vdn": Parts(QSettings, QActor, QObjective, OffPolicyLearner, GroupModule),
    "qmix": Parts(QMIXSettings, QActor, QObjective, OffPolicyLearner, GroupModule),
    "dqn": Parts(DQNSettings, QActor, QObjective, OffPolicyLearner, GroupModule),
    "ppo": Parts(PPOSettings, StochasticActor, PPOObjective, OnPolicyLearner, GroupModule),
    "mappo": Parts(PPOSettings, StochasticActor, MAPPOObjective, OnPolicyLearner, GroupModule),
    "masac": Parts(SACSettings, SoftActor, SACObjective, OffPolicyLearner, GroupModule),
    "bc": Parts(BCSettings, StochasticActor, CloningObjective, CloningLearner, GroupModule),
}
