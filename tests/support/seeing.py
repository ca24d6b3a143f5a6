"""An env that shows its cue through a vision model."""

import numpy as np
import torch
from gymnasium import Env, spaces

import marl


def eyes():
    return torch.nn.Linear(4, 4, bias=False)


def write_eyes(shift=0, file="eyes.pth", gain=1):
    torch.save({"weight": gain * torch.eye(4).roll(shift, 0)}, file)


class Seeing(Env):
    """Pays 1 for naming the cue. It sees through each of `files`, which with `late` it loads at a step."""

    observation_space, action_space = spaces.Box(-9, 9, (4,)), spaces.Discrete(4)

    def __init__(self, files=("eyes.pth",), late=False, steps=5):
        self.files, self.steps = files, steps
        self.models = [] if late else self.load()

    def load(self):
        return [marl.load_model(eyes, file) for file in self.files]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.models, self.time, reward = self.models or self.load(), self.time + 1, float(action == self.cue)
        return self.look(), reward, False, self.time == self.steps, {}

    def look(self):
        self.cue = self.np_random.integers(4)
        seen = np.eye(4, dtype=np.float32)[[self.cue]]
        for model in self.models:
            seen = model(seen)
        return seen[0]
