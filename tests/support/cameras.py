"""An env that shows each agent a spot, and small vision models for it. The env has no marl code."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

SIDE, STEPS = 16, 5
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


class Spots(ParallelEnv):
    """Pays each agent 1 for naming the quarter of its picture that holds a spot. Random play earns 1.25."""

    metadata: ClassVar = {"name": "spots"}
    possible_agents: ClassVar = ["agent_0", "agent_1"]
    frames = 0  # that all envs of this process have shown

    def __init__(self, shape=(SIDE, SIDE, 3), dtype="uint8", high=255, leaves=False):
        self.box = spaces.Box(0, float(high), tuple(shape), np.dtype(dtype).type)
        self.leaves = leaves

    def observation_space(self, agent):
        return spaces.Dict({"camera": self.box, "clock": spaces.Box(0, 1, (1,))})

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.random, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self.look(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards, self.time = (
            {a: float(np.all(actions[a] == self.spots[a])) for a in self.agents},
            self.time + 1,
        )
        gone = {a: self.leaves and a == "agent_1" and self.time == 2 for a in rewards}
        late = dict.fromkeys(rewards, self.time == STEPS)
        self.agents = [a for a in rewards if not (gone[a] or late[a])]
        return self.look(list(rewards)), rewards, gone, late, {a: {} for a in rewards}

    def look(self, agents):
        self.spots = {agent: self.random.integers(4) for agent in agents}
        Spots.frames += len(agents)
        clock = np.float32([self.time / STEPS])
        return {agent: {"camera": self.draw(spot), "clock": clock} for agent, spot in self.spots.items()}

    def draw(self, spot):
        frame, shape = self.random.uniform(0, 0.2, self.box.shape), self.box.shape
        plane = np.moveaxis(frame, 0, -1) if shape[0] <= 4 else frame
        top, left = (side // 2 * half + 2 for side, half in zip(plane.shape, divmod(spot, 2), strict=False))
        plane[top : top + 4, left : left + 4] = 1
        return (frame * min(self.box.high.max(), 255)).astype(self.box.dtype)


def small():
    """A CNN whose map has a quarter of the picture's side."""
    from torch import nn

    return nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.Tanh(), nn.Conv2d(4, 3, 2, 2))


BATCHES = []  # the size of each batch that a counted model has been given


def counted():
    model = small()
    model.register_forward_pre_hook(lambda _, inputs: BATCHES.append(len(inputs[0])))
    return model


def blind():
    """Gives zeros, until it is trained."""
    model = small()
    model[2].weight.data.zero_()
    return model


def unchanged():
    from torch import nn

    return nn.Identity()


def resized(side):
    from torch import nn

    return nn.Upsample(side)


def flaky():
    """Fails in its tenth call, and gives NaNs in its twentieth."""
    model, calls = small(), []

    def spoil(module, inputs, output):
        calls.append(None)
        if len(calls) == 10:
            raise RuntimeError("the model hiccuped")
        return output * np.nan if len(calls) == 20 else output

    model.register_forward_hook(spoil)
    return model


def save_vit(folder="vit"):
    """A small transformer with a classifier, as `transformers` saves one. It takes 32 x 32 pictures."""
    import transformers

    config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.3, **TINY)
    (model := transformers.ViTForImageClassification(config).eval()).save_pretrained(folder)
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]}
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}, resample=3, **statistics)
    processor.save_pretrained(folder)
    return model, processor
