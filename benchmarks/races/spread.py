"""MPE's simple_spread with 3 agents, as a BatchedEnv."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

import marl
from marl.envs import BatchedEnv, Observation, Step

PUSHES = 5 * np.array([0, -1, 1, -1j, 1j], np.complex64)  # places and speeds are complex numbers
OTHERS = np.array([[1, 2], [0, 2], [0, 1]])
TOUCHING, SOFTNESS, STIFFNESS, DT = 0.3, 1e-3, 100, 0.1


class Spread(BatchedEnv):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (18,)), spaces.Discrete(5)
    possible_agents = ("agent_0", "agent_1", "agent_2")

    def __init__(self) -> None:
        self.num_envs = envs = marl.context().num_envs
        self._places, self._speeds, self._landmarks = np.zeros((3, envs, 3), np.complex64)
        self._time = np.zeros(envs, int)

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        drawn = np.random.default_rng(seeds).uniform(-1, 1, (2, len(indices), 6)).view(complex)
        self._places[indices], self._landmarks[indices] = drawn
        self._speeds[indices] = self._time[indices] = 0
        return Observation(self._seen()[indices].view(np.float32))

    def step(self, actions: np.ndarray) -> Step:
        apart = self._places[..., None] - self._places[:, OTHERS]
        distance = np.abs(apart)
        overlap = SOFTNESS * np.logaddexp(0, (TOUCHING - distance) / SOFTNESS)
        force = PUSHES[actions] + STIFFNESS * (apart * (overlap / distance)).sum(-1)
        self._places += DT * self._speeds
        self._speeds = 0.75 * self._speeds + DT * force
        self._time += 1
        seen = self._seen()
        distances = np.abs(seen[..., 2:7])
        uncovered = distances[..., :3].min(1).sum(1, keepdims=True)
        reward = -(uncovered + (distances[..., 3:] < TOUCHING).sum(-1)) / 2
        late = self._time == 25
        return Step(Observation(seen.view(np.float32)), reward, np.zeros_like(late), late)

    def _seen(self) -> np.ndarray:
        seen, own = np.zeros((self.num_envs, 3, 9), np.complex64), self._places[..., None]
        seen[..., 0], seen[..., 1] = self._speeds, self._places
        seen[..., 2:5], seen[..., 5:7] = self._landmarks[:, None] - own, self._places[:, OTHERS] - own
        return seen
