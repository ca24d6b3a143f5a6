"""The batched env protocol, and what brings every other kind of env to it."""

from marl.envs.batched import BatchedEnv, Observation, Step
from marl.envs.parallel import parallel_env

__all__ = ["BatchedEnv", "Observation", "Step", "parallel_env"]
