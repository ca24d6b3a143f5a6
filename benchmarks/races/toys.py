"""Envs that cost next to nothing, so that the trainer's own cost shows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import marl
from marl.envs import BatchedEnv, Observation, Step

SEEN, ACTED = spaces.Box(-1, 1, (16,)), spaces.Discrete(5)
AGENTS, STEPS = 3, 50


def _views(agents: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, (STEPS + 1, agents, 16)).astype(np.float32)


class DictToy(MultiAgentEnv):
    """RLlib's own kind of env, so that RLlib needs no wrapper."""

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.agents = self.possible_agents = [f"agent_{index}" for index in range(AGENTS)]
        self.observation_spaces = dict.fromkeys(self.agents, SEEN)
        self.action_spaces = dict.fromkeys(self.agents, ACTED)
        self._views = [dict(zip(self.agents, view, strict=True)) for view in _views(AGENTS)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        self._time = 0
        return dict(self._views[0]), {}

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        self._time += 1
        rewards = {agent: 1.0 if action == 1 else 0.0 for agent, action in actions.items()}
        return (
            dict(self._views[self._time]),
            rewards,
            {"__all__": self._time == STEPS},
            {"__all__": False},
            {},
        )


class BatchedToy(BatchedEnv):
    """The same game."""

    observation_space, action_space = SEEN, ACTED

    def __init__(self, agents: int = AGENTS, steps: int = STEPS) -> None:
        self.num_envs, self.possible_agents = marl.context().num_envs, range(agents)
        self._views, self._steps, self._time = _views(agents), steps, np.zeros(self.num_envs, int)

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        self._time[indices] = 0
        return Observation(self._views[self._time[indices]])

    def step(self, actions: np.ndarray) -> Step:
        self._time += 1
        seen, over = Observation(self._views[self._time % len(self._views)]), self._time == self._steps
        return Step(seen, actions == 1, over, np.zeros_like(over))
