"""PPO and MAPPO, one policy-gradient learner with two critics, and BC, which clones the same policy."""

from marl.algorithms.registry import register_algorithm

PPO = register_algorithm(
    "ppo", based_on="ppo", description="Independent PPO: each agent's critic sees only what that agent sees."
)
MAPPO = register_algorithm(
    "mappo", based_on="mappo", description="PPO whose critic also sees the global state."
)
BC = register_algorithm("bc", based_on="bc", description="Behaviour cloning of the actions in `input`.")
PPOConfig, MAPPOConfig, BCConfig = PPO.config_class, MAPPO.config_class, BC.config_class
