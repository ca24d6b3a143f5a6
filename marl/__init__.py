"""Multi-agent reinforcement learning on simulators, on Ray RLlib."""

from typing import TYPE_CHECKING

from marl.lazy import after_import, lazy_exports, listing
from marl.version import __version__ as __version__

if TYPE_CHECKING:
    from marl.algorithms.registry import register_algorithm
    from marl.devices.context import context
    from marl.envs.registry import register_env
    from marl.experiments.policy import load_policy
    from marl.perception.loading import load_model
    from marl.recordings.writer import RecordingWriter
    from marl.rllib.stock.algorithm import stock_config
    from marl.scripting import Run, train
    from marl.simulators.process import Simulator

__all__ = [
    "RecordingWriter",
    "Run",
    "Simulator",
    "context",
    "load_model",
    "load_policy",
    "register_algorithm",
    "register_env",
    "stock_config",
    "train",
]
__dir__ = listing(__name__, "algorithms", "envs", "errors", "simulators")

__getattr__ = lazy_exports(
    __name__,
    {
        "algorithms.registry": ["register_algorithm"],
        "devices.context": ["context"],
        "envs.registry": ["register_env"],
        "experiments.policy": ["load_policy"],
        "perception.loading": ["load_model"],
        "recordings.writer": ["RecordingWriter"],
        "rllib.stock.algorithm": ["stock_config"],
        "scripting": ["Run", "train"],
        "simulators.process": ["Simulator"],
    },
)

after_import("ray.tune", "marl.rllib.tune_hooks")
after_import("ray.rllib.utils.framework", "marl.rllib.without_jax")
after_import("ray.rllib.algorithms.algorithm", "marl.rllib.saved_algorithms")
after_import("numba", "marl.numba_cache")
