"""QMIX, VDN and DQN: one Q-learner with three mixers."""

from marl.algorithms.registry import register_algorithm

VDN = register_algorithm("vdn", based_on="vdn", description="The group's value is the sum of its agents'.")
QMIX = register_algorithm(
    "qmix",
    based_on="qmix",
    description="The group's value is a monotonic mix of its agents', steered by the global state.",
)
DQN = register_algorithm(
    "dqn",
    based_on="dqn",
    description="Independent Q-learning: each agent fits its own value to the group's reward.",
)
VDNConfig, QMIXConfig, DQNConfig = VDN.config_class, QMIX.config_class, DQN.config_class
