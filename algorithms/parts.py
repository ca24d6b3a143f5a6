"""What an algorithm of your own is made from. docs/extending.md shows how."""

from marl.algorithms.losses import clipped_policy_loss, lambda_returns, masked_mean, td_loss
from marl.algorithms.objectives.ppo import MAPPOObjective, PPOObjective
from marl.algorithms.objectives.q_learning import QObjective
from marl.algorithms.objectives.sac import SACObjective
from marl.algorithms.off_policy import OffPolicyLearner
from marl.algorithms.on_policy import OnPolicyLearner
from marl.config.algorithm_settings import DQNSettings, PPOSettings, QMIXSettings, QSettings, SACSettings
from marl.training.optimizer import ParameterGroup

__all__ = [
    "DQNSettings",
    "MAPPOObjective",
    "OffPolicyLearner",
    "OnPolicyLearner",
    "PPOObjective",
    "PPOSettings",
    "ParameterGroup",
    "QMIXSettings",
    "QObjective",
    "QSettings",
    "SACObjective",
    "SACSettings",
    "clipped_policy_loss",
    "lambda_returns",
    "masked_mean",
    "td_loss",
]
