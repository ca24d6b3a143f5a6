"""The batched env protocol, and what brings every other kind of env to it."""

from marl.envs.batched import BatchedEnv, Observation, Step

__all__ = ["BatchedEnv", "Observation", "Step"]
