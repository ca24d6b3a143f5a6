"""Envs for `env_python`: they import NumPy and old gym, and nothing of marl's."""

import enum
import sys

import gym
import numpy as np


class Mood(enum.Enum):
    CALM = 1


class Cues(gym.Env):
    """Two agents repeat a cue for 10 steps, in gym 0.21's API."""

    def __init__(self, pay=1.0):
        seen = gym.spaces.Dict({"cue": gym.spaces.Discrete(3), "frame": gym.spaces.Box(0, 1, (2,))})
        self.observation_space, self.action_space = [seen] * 2, [gym.spaces.Discrete(3)] * 2
        self.pay, self.modules = pay, [name for name in ("marl", "ray", "torch") if name in sys.modules]
        self.numpy = np.__version__

    def seed(self, seed=None):
        self.random = np.random.RandomState(seed)

    def reset(self):
        self.time = 0
        return self.deal()

    def step(self, actions):
        rewards = self.pay * (np.array(actions) == self.cues).astype(np.float32)
        self.time += 1
        info = {"hits": rewards.sum(), "mood": Mood.CALM, "junk": (each for each in ())}
        return self.deal(), list(rewards), [self.time == 10] * 2, info

    def deal(self):
        self.cues = self.random.randint(3, size=2)
        return [{"cue": cue, "frame": np.zeros(2, np.float32)} for cue in self.cues]


gym.envs.registration.register("ForeignCues-v0", entry_point="foreign_envs:Cues", max_episode_steps=5)


def by_place(config):
    return Cues(pay=config["pay"] + config.vector_index)
