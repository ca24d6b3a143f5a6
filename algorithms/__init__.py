"""QMIX, VDN, DQN, PPO, MAPPO and MASAC, as RLlib Algorithms."""

from typing import TYPE_CHECKING

from marl.lazy import lazy_exports

if TYPE_CHECKING:
    from marl.algorithms.ppo import MAPPO, PPO, MAPPOConfig, PPOConfig
    from marl.algorithms.q_learning import DQN, QMIX, VDN, DQNConfig, QMIXConfig, VDNConfig
    from marl.algorithms.sac import MASAC, MASACConfig

__all__ = [
    "DQN",
    "MAPPO",
    "MASAC",
    "PPO",
    "QMIX",
    "VDN",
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
        "ppo": ["MAPPO", "MAPPOConfig", "PPO", "PPOConfig"],
        "q_learning": ["DQN", "DQNConfig", "QMIX", "QMIXConfig", "VDN", "VDNConfig"],
        "sac": ["MASAC", "MASACConfig"],
    },
)
