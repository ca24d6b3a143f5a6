"""What an algorithm of your own is made from. docs/extending.md shows how."""

from marl.algorithms.losses import clipped_policy_loss, lambda_returns, masked_mean, td_loss
from marl.algorithms.nn.actors import QActor, StochasticActor
from marl.algorithms.nn.networks import SharedNetwork
from marl.algorithms.nn.soft_actor import SoftActor
from marl.algorithms.objectives.base import Objective
from marl.algorithms.objectives.ppo import MAPPOObjective, PPOObjective
from marl.algorithms.objectives.q_learning import QObjective
from marl.algorithms.objectives.sac import SACObjective
from marl.algorithms.off_policy import OffPolicyLearner
from marl.algorithms.on_policy import OnPolicyLearner
from marl.config.algorithm_settings import DQNSettings, PPOSettings, QMIXSettings, QSettings, SACSettings
from marl.sampling.acting import Decision, NoiseGenerator, Policy
from marl.training.optimizer import ParameterGroup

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
