"""The env and the vision model with which a GPU is checked."""

import os

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.utils.typing import MultiAgentDict
from torch import Tensor, nn

CAMERAS, CUES, STEPS = ["camera_0", "camera_1"], 4, 10


def vision_model(seed: int = 0) -> nn.Module:
    """A CNN from `[B, 3, H, W]` to 17 heatmaps. With no biases, a wrong input shows in full."""
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 7, 4, 3, bias=False)]
    for _ in range(6):
        layers += [nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, 1, 1, bias=False)]
    model, generator = (
        nn.Sequential(*layers, nn.Conv2d(64, 17, 1, bias=False)),
        torch.Generator().manual_seed(seed),
    )
    for weight in (each for each in model.parameters() if each.ndim == 4):
        nn.init.kaiming_normal_(weight, generator=generator)
    return model.eval()


class Cameras(MultiAgentEnv):
    """Each camera earns 1 for naming a cue, which it sees through weights that a bare `torch.load` opens."""

    def __init__(self, weights: str) -> None:
        super().__init__()
        self._weights: Tensor = torch.load(weights)
        self.agents = self.possible_agents = CAMERAS
        self.observation_spaces = dict.fromkeys(CAMERAS, spaces.Box(0, 1, (CUES,)))
        self.action_spaces: dict[str, spaces.Space] = dict.fromkeys(CAMERAS, spaces.Discrete(CUES))

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[MultiAgentDict, ...]:
        """The first observations, and no infos."""
        self._rng, self._time = np.random.default_rng(seed), 0
        return self._deal(), {}

    def step(self, actions: MultiAgentDict) -> tuple[MultiAgentDict, ...]:
        """Steps. The metrics tell where the weights are, and how many GPUs this process can see."""
        rewards = {id: float(action == self._cues[id]) for id, action in actions.items()}
        self._time += 1
        shown = len([gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu])
        infos = {id: {"metrics": {"on_gpu": float(self._weights.is_cuda), "gpus": shown}} for id in CAMERAS}
        return self._deal(), rewards, {"__all__": self._time == STEPS}, {"__all__": False}, infos

    def _deal(self) -> MultiAgentDict:
        self._cues = {id: int(self._rng.integers(CUES)) for id in CAMERAS}
        return {id: self._weights[cue].cpu().numpy() for id, cue in self._cues.items()}
