"""Bring your own env: a PettingZoo env that starts a simulator and runs a vision model on its frames.

Two cameras each learn to turn until the person is in the middle of the frame.

    python examples/own_env.py [--local]

To train it from the command line, put `env: own_env:Spotters` in an experiment file beside this one.
"""

import sys

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marl
from marl.simulators import UnrealCVClient, decode_image

STEPS, TURN, DISTANCE = 10, 8, 400


class Spotter(torch.nn.Module):
    """Stands in for your model: uint8 masks `[B, H, W, 4]` to where the person is, from -1 (left) to 1."""

    independent_rows = True  # no frame affects another's answer, so several envs' calls may run as one batch

    def forward(self, frames):
        columns = frames[..., :3].amax(-1).sum(1).float()
        across = torch.linspace(-1, 1, columns.shape[1], device=frames.device)
        return (columns @ across / columns.sum(1).clamp(min=1))[:, None]


class Spotters(ParallelEnv):
    def __init__(self, cameras=2):
        self.possible_agents = [f"camera_{index}" for index in range(cameras)]
        # Yours: marl.Simulator(["binaries/City.sh", "-cvport", "{port}", "-graphicsadapter={gpu}"])
        self.simulator = marl.Simulator(["marl-crowd-sim", "-cvport", "{port}"])
        self.client = UnrealCVClient(self.simulator.port)
        # Yours: marl.load_model(PoseNet, weights="pose.pth"). The envs of a runner share one copy.
        self.model = marl.load_model(Spotter)
        self.ids = range(1, cameras + 1)  # camera 0 is the player's pawn, which may fall or collide
        self.client.request_batch(["vset /cameras/spawn"] * cameras)
        self.client.request_batch([f"vset /camera/{id}/size 64 48" for id in self.ids])

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        random = np.random.default_rng(seed)
        self.client.request(f"vset /crowd/reset {random.integers(2**31)} 1")
        x, y, _ = map(float, self.client.request("vget /object/person_0/location").split())
        self.agents, self.time = list(self.possible_agents), 0
        self.client.request_batch(
            [f"vset /camera/{id}/location {x - DISTANCE:.1f} {y:.1f} 100" for id in self.ids]
        )
        self.yaws = random.uniform(-35, 35, len(self.agents))
        return self.look(), {agent: {} for agent in self.agents}

    def step(self, actions):
        agents, self.time = self.agents, self.time + 1
        self.yaws = (self.yaws + TURN * np.array([actions[agent] for agent in agents])).clip(-40, 40)
        observations, over = self.look(), self.time == STEPS
        rewards = {agent: float(abs(yaw) < TURN) for agent, yaw in zip(agents, self.yaws, strict=True)}
        self.agents = [] if over else agents
        infos = {agent: {"metrics": {"degrees_off": np.abs(self.yaws).mean()}} for agent in agents}
        return observations, rewards, dict.fromkeys(agents, False), dict.fromkeys(agents, over), infos

    def look(self):
        turns = [f"vset /camera/{id}/rotation 0 {yaw:.2f} 0" for id, yaw in enumerate(self.yaws, 1)]
        reads = [f"vget /camera/{id}/object_mask bmp" for id in self.ids]
        frames = [decode_image(reply) for reply in self.client.request_batch(turns + reads)[len(turns) :]]
        return dict(zip(self.agents, self.model(np.stack(frames)), strict=True))

    def close(self):
        self.client.close()
        self.simulator.close()


if __name__ == "__main__":
    from marl.algorithms import PPOConfig

    marl.register_env("spotters", lambda config: Spotters(**config))
    algorithm = (
        PPOConfig()
        .environment("spotters", env_config={"cameras": 2})
        .env_runners(num_env_runners=2, num_envs_per_env_runner=2, num_gpus_per_env_runner="auto")
        .training(gamma=0.9)
        .debugging(seed=0, local="--local" in sys.argv)
        .build_algo()
    )
    for _ in range(6):
        print(f"return {algorithm.train()['env_runners']['episode_return_mean']:.2f} of {STEPS}")
    algorithm.stop()
