"""The `BatchedEnv` interface, the bundled envs, and adapters for other libraries' envs."""

from marl.envs.batched import BatchedEnv, Observation, Step
from marl.envs.parallel import parallel_env

__all__ = ["BatchedEnv", "Observation", "Step", "parallel_env"]
