"""PPO and MAPPO: one policy-gradient learner with two critics."""

from marl.algorithms.objectives.ppo import MAPPOObjective, PPOObjective
from marl.algorithms.on_policy import OnPolicyLearner
from marl.algorithms.registry import register_algorithm
from marl.config.algorithm_settings import PPOSettings

PPO = register_algorithm(
    "ppo",
    settings=PPOSettings,
    actor="stochastic",
    objective=PPOObjective,
    learner=OnPolicyLearner,
    description="Independent PPO: each agent's critic sees only what that agent sees.",
)
MAPPO = register_algorithm(
    "mappo",
    based_on=PPO,
    objective=MAPPOObjective,
    description="PPO whose critic also sees the global state.",
)
PPOConfig, MAPPOConfig = PPO.config_class, MAPPO.config_class
