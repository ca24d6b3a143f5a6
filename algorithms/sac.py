"""MASAC: soft actor-critic with a critic of the whole team."""

from marl.algorithms.objectives.sac import SACObjective
from marl.algorithms.off_policy import OffPolicyLearner
from marl.algorithms.registry import register_algorithm
from marl.config.algorithm_settings import SACSettings

MASAC = register_algorithm(
    "masac",
    settings=SACSettings,
    actor="soft",
    objective=SACObjective,
    learner=OffPolicyLearner,
    description="Soft actor-critic, whose critic sees the state, every observation and every action.",
)
MASACConfig = MASAC.config_class
