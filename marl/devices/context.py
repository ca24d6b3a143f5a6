"""What an env may know about the place where it runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from marl.devices.inventory import VISIBLE, installed_gpus, select_gpus


@dataclass(frozen=True)
class Context:
    """An env's device, indices and seed."""

    device: str = "cpu"  # for the vision model: "cpu" or "cuda:N"
    runner_index: int = 0  # from 1, as in RLlib; 0 when there are no remote runners
    env_index: int = 0
    num_envs: int = 1  # on this runner: the size that a BatchedEnv must have
    seed: int = 0  # differs for every env of a run
    evaluation: bool = False
    render_gpu: int | None = None  # the renderer's number for this runner's card
    log_dir: Path | None = None
    runner_envs: int | None = None  # on this runner, where `num_envs` is only a shard's


current: ContextVar[Context | None] = ContextVar("marl_context", default=None)
_process: list[Context] = []


def context() -> Context:
    """The device, indices and seed of the env that is being built, reset or stepped.

    Outside a run it describes this process: its first visible GPU, or the CPU.
    """
    if (here := current.get()) is not None:
        return here
    if _process:  # a thread that an env started
        return _process[-1]
    gpus = select_gpus(os.environ.get(VISIBLE), installed_gpus())
    return Context("cuda:0", render_gpu=gpus[0].index) if gpus else Context()


@contextmanager
def entered(here: Context) -> Iterator[None]:
    """Makes `here` this thread's context for a block."""
    token = current.set(here)
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def process_default(here: Context) -> Iterator[None]:
    """Makes `here` the context of threads that have none of their own, for a block."""
    _process.append(here)
    try:
        yield
    finally:
        _process[:] = [other for other in _process if other is not here]
