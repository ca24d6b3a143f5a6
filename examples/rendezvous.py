"""A sparse task: three agents walk on a grid, and are paid only once all have reached its centre.

marl train examples/rendezvous.yaml
marl train examples/rendezvous.yaml curriculum=null    # learns nothing
"""

import numpy as np
from gymnasium import Env, spaces

AGENTS, STEPS, FARTHEST = 3, 25, 10
MOVES = np.array([[0, 0], [0, 1], [0, -1], [1, 0], [-1, 0]])


class Rendezvous(Env):
    observation_space = spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,))] * AGENTS)
    action_space = spaces.Tuple([spaces.Discrete(len(MOVES))] * AGENTS)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        distance = (options or {}).get("distance", FARTHEST)
        across = self.np_random.integers(distance + 1, size=AGENTS)
        self.places = np.stack([across, distance - across], 1) * self.np_random.choice([-1, 1], (AGENTS, 2))
        self.left = min(STEPS, 3 * distance)
        return tuple(self.places), {}

    def step(self, actions: tuple[int, ...]) -> tuple:
        walking = self.places.any(1, keepdims=True)  # whoever has arrived waits there
        self.places, self.left = self.places + walking * MOVES[list(actions)], self.left - 1
        met = not self.places.any()
        # The deadline is part of the task, so it terminates: a truncated episode would count as going on.
        return tuple(self.places), float(met), met or self.left == 0, False, {}
