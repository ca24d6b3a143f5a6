"""The pose CNN on 8 envs of 3 cameras, against one eager call for each frame."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import safetensors.torch
import torch

import marl
from marl.envs.active_pose.vision.pose_net import CROP, WEIGHTS, PoseNet
from races.toys import DictToy
from races.track import Race, Turn, at_its_best, config_of, rate, running_briefly

ENVS, CAMERAS = 8, 3
FRAMES = np.random.default_rng(0).integers(256, size=(ENVS * CAMERAS, CROP, CROP, 4), dtype=np.uint8)


@contextmanager
def frame_by_frame() -> Iterator[Turn]:
    device, module = marl.context().device, PoseNet().eval()
    module.load_state_dict(safetensors.torch.load_file(WEIGHTS))
    module.to(device)

    @torch.inference_mode()
    def work() -> int:
        return len([module(torch.from_numpy(frame[None]).to(device)).cpu().numpy() for frame in FRAMES])

    yield at_its_best(partial(rate, work))


@contextmanager
def in_one_call() -> Iterator[Turn]:
    model = marl.load_model(PoseNet, WEIGHTS)
    yield at_its_best(partial(rate, lambda: len(model(FRAMES))))


class Seeing(DictToy):
    """Knows nothing of the other envs."""

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self._model = marl.load_model(PoseNet, WEIGHTS)
        self._frames = np.split(FRAMES, ENVS)[marl.context().env_index]

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        self._model(self._frames)
        return super().step(actions)


@contextmanager
def from_threads() -> Iterator[Turn]:
    """The whole sampling loop, the policy included."""
    settings = {"num_envs_per_env_runner": ENVS, "env_stepping": "threads", "num_gpus_per_env_runner": "auto"}
    with running_briefly(config_of("ppo", env=Seeing, **settings)) as algorithm:
        runner = algorithm.env_runner_group.local_env_runner
        yield rate(lambda: CAMERAS * runner.sample(num_timesteps=400)[0].steps)


RACES = [
    Race("perception", in_one_call, frame_by_frame, 4, "frames/s"),
    Race("perception-threads", from_threads, frame_by_frame, 1, "frames/s"),
]
