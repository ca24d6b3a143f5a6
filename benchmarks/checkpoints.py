"""How long a run with 1 GB of frames in its replay stalls for a checkpoint, and how far its memory rises.

python benchmarks/checkpoints.py
"""

import logging
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gymnasium import spaces
from races.track import config_of, running_briefly

from marl.config.run_settings import CheckpointSettings
from marl.envs import BatchedEnv, Observation, Step
from marl.runs.folder import RunFolder
from marl.runs.recorder import Recorder

SHAPE, ENVS = (128, 128, 3), 8


class Frames(BatchedEnv):
    observation_space, action_space, possible_agents = (
        spaces.Box(0, 255, SHAPE, np.uint8),
        spaces.Discrete(2),
        ("a",),
    )
    num_envs, frames = ENVS, np.random.default_rng(0).integers(256, size=(ENVS, 1, *SHAPE), dtype=np.uint8)

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        return Observation(self.frames[indices])

    def step(self, actions: np.ndarray) -> Step:
        return Step(Observation(self.frames), np.ones(ENVS), np.zeros(ENVS, bool), np.zeros(ENVS, bool))


def gigabytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def main() -> None:
    logging.disable(logging.WARNING)
    config = config_of(
        "dqn", env=Frames, num_envs_per_env_runner=ENVS, replay_memory_mb=1024, training_intensity=0.1
    )
    with running_briefly(config) as algorithm, tempfile.TemporaryDirectory() as out:
        while algorithm.env_steps < 2**30 / np.prod(SHAPE):
            result = algorithm.train()
        folder = RunFolder.create({}, Path(out, "run"))
        recorder = Recorder(
            folder,
            algorithm.trainer.checkpointer,
            algorithm.event_log,
            CheckpointSettings(checkpoint_every_s=3600),
            0,
        )
        recorder.record(result)
        recorder._saved_at = -3600
        Path("/proc/self/clear_refs").write_text("5")
        before, steps, start = gigabytes("VmRSS"), algorithm.env_steps, time.perf_counter()
        recorder.record(result)
        stall = time.perf_counter() - start
        while not folder.checkpoints:
            algorithm.train()
        print(
            f"Stalled for {stall:.3f} s; written in {time.perf_counter() - start:.1f} s, beside "
            f"{algorithm.env_steps - steps:,} env steps; "
            f"memory rose from {before:.2f} to {gigabytes('VmHWM'):.2f} GB"
        )
        folder.close()


if __name__ == "__main__":
    main()
