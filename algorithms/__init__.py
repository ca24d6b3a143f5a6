"""QMIX, VDN, DQN, PPO, MAPPO, MASAC and BC, as RLlib Algorithms."""

from typing import TYPE_CHECKING

from marl.lazy import lazy_exports

if TYPE_CHECKING:
    from marl.algorithms.ppo import BC, MAPPO, PPO, BCConfig, MAPPOConfig, PPOConfig
    from marl.algorithms.q_learning import DQN, QMIX, VDN, DQNConfig, QMIXConfig, VDNConfig
    from marl.algorithms.sac import MASAC, MASACConfig

__all__ = [
    "BC",
    "DQN",
    "MAPPO",
    "MASAC",
    "PPO",
    "QMIX",
    "VDN",
    "BCConfig",
    "DQNConfig",
    "MAPPOConfig",
    "MASACConfig",
    "PPOConfig",
    "QMIXConfig",
    "VDNConfig",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "ppo": ["BC", "BCConfig", "MAPPO", "MAPPOConfig", "PPO", "PPOConfig"],
        "q_learning": ["DQN", "DQNConfig", "QMIX", "QMIXConfig", "VDN", "VDNConfig"],
        "sac": ["MASAC", "MASACConfig"],
    },
)
