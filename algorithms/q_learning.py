"""QMIX, VDN and DQN: one Q-learner with three mixers."""

from marl.algorithms.objectives.q_learning import QObjective
from marl.algorithms.off_policy import OffPolicyLearner
from marl.algorithms.registry import register_algorithm
from marl.config.algorithm_settings import DQNSettings, QMIXSettings, QSettings

VDN = register_algorithm(
    "vdn",
    settings=QSettings,
    actor="q",
    objective=QObjective,
    learner=OffPolicyLearner,
    description="The group's value is the sum of its agents'.",
)
QMIX = register_algorithm(
    "qmix",
    based_on=VDN,
    settings=QMIXSettings,
    description="The group's value is a monotonic mix of its agents', steered by the global state.",
)
DQN = register_algorithm(
    "dqn",
    based_on=VDN,
    settings=DQNSettings,
    description="Independent Q-learning: each agent fits its own value to the group's reward.",
)
VDNConfig, QMIXConfig, DQNConfig = VDN.config_class, QMIX.config_class, DQN.config_class
