"""Envs with the outward shapes of old gym programs. Each agent earns 1 a step for naming the bit it sees."""

import gym
import gymnasium
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

STEPS = 5


class Arena(gym.Env):
    """As UnrealZoo's: lists of spaces that are known only after a reset, stacked frames, and four results."""

    def __init__(self, populations=(2,), steps=STEPS):
        self.populations, self.steps, self.seeds = list(populations), steps, []
        self.observation_space = self.action_space = []

    def seed(self, seed=None):
        self.seeds.append(seed)
        self.random = np.random.default_rng(seed)

    def reset(self):
        count = self.populations.pop(0) if len(self.populations) > 1 else self.populations[0]
        self.observation_space = [gym.spaces.Box(0, 255, (6, 8, 3), np.uint8)] * count
        self.action_space, self.time = [gym.spaces.Discrete(2)] * count, 0
        return self._frames()

    def step(self, actions):
        assert type(actions) is list and len(actions) == len(self.bits)
        rewards, self.time = (np.array(actions) == self.bits).astype(float), self.time + 1
        return self._frames(), rewards, self.time == self.steps, {"Collision": 1, "Pose": np.zeros(6)}

    def render(self, mode="human"):
        return np.full((6, 8, 3), 9, np.uint8) if mode == "rgb_array" else None

    def _frames(self):
        self.bits = self.random.integers(2, size=len(self.action_space))
        return np.ones((len(self.bits), 6, 8, 3), np.uint8) * (200 * self.bits).astype(np.uint8).reshape(
            -1, 1, 1, 1
        )


gym.register("Arena-v0", entry_point="old_style:Arena", kwargs={"steps": 1000}, max_episode_steps=3)


def cameras(library=gym):
    """As Active3DPose's: a wrapper and an RLlib env at once, whose `reset` passes its keywords on."""

    class Core(library.Env):
        observation_space = library.spaces.Box(0, 1, (1,))
        action_space = library.spaces.MultiDiscrete([3, 2])
        random = np.random.default_rng(0)

        def reset(self):
            self.time, self.bits = 0, self.random.integers(2, size=2)
            return self.bits[:, None]

        def step(self, actions):
            rewards = [float(action[1] == bit) for action, bit in zip(actions, self.bits, strict=True)]
            self.time, self.bits = self.time + 1, self.random.integers(2, size=2)
            infos = [{"mpjpe_3d": error, "TimeLimit.truncated": self.time == STEPS} for error in (4, 6)]
            return self.bits[:, None], rewards, [self.time == STEPS] * 2, infos

    class Cameras(library.Wrapper, MultiAgentEnv):
        def __init__(self):
            library.Wrapper.__init__(self, Core())
            self.agent_ids = ["left", "right"]
            self._agent_ids = set(self.agent_ids)

        def reset(self, **options):
            return dict(zip(self.agent_ids, self.env.reset(**options), strict=True))

        def step(self, actions):
            results = self.env.step([actions[agent] for agent in self.agent_ids])
            seen, rewards, done, infos = (dict(zip(self.agent_ids, each, strict=True)) for each in results)
            return seen, rewards, done | {"__all__": all(done.values())}, infos

    return Cameras()


def make_env(env_config):
    assert env_config.vector_index >= 0
    return cameras({"gym": gym, "gymnasium": gymnasium}[env_config.get("library", "gym")])
