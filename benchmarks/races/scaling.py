"""An iteration with ten times the agents, envs or episode length, against the same without."""

import ctypes
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from races.toys import BatchedToy
from races.track import Contender, Race, Turn, config_of, running_briefly

BASE = {"agents": 4, "envs": 16, "steps": 32}
ABOUT_TEN = 12


def seconds(algorithm: Any) -> float:
    start = time.perf_counter()
    algorithm.train()
    return time.perf_counter() - start


def megabytes(algorithm: Any) -> float:
    """How far the process's peak rises above its start."""

    def status(key: str) -> float:
        return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    algorithm.train()
    return status("VmHWM") - before


def sized(name: str, measure: Callable[[Any], float], agents: int, envs: int, steps: int) -> Contender:
    """One whole episode from each env, learned from in whole sequences by a recurrent policy."""
    batch = envs * steps
    own = {"minibatch_size": batch // 2, "num_epochs": 2}
    if name == "qmix":
        own = {"training_intensity": 2, "num_steps_sampled_before_learning_starts": 0}

    @contextmanager
    def contender() -> Iterator[Turn]:
        config = config_of(
            name, env=BatchedToy, env_config={"agents": agents, "steps": steps}, recurrent=True, **own
        )
        sizes = {"num_envs_per_env_runner": envs, "train_batch_size_per_learner": batch}
        lengths = {"sequence_length": steps, "rollout_fragment_length": steps}
        with running_briefly(
            config.update_from_dict(sizes | lengths | {"min_sample_timesteps_per_iteration": 0})
        ) as trained:
            yield lambda: measure(trained)

    return contender


RACES = [
    Race(
        f"{name}-{axis}-{cost}",
        sized(name, measure, **BASE | {axis: 10 * BASE[axis]}),
        sized(name, measure, **BASE),
        ABOUT_TEN,
        unit,
        at_most=True,
    )
    for name in ("mappo", "qmix")
    for axis in BASE
    for cost, measure, unit in (("time", seconds, "s"), ("memory", megabytes, "MB"))
]
