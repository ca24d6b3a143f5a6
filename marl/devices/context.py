"""`marl.context()`, which tells an env its device, indices and seed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from marl.devices.inventory import VISIBLE, installed_gpus, select_gpus

TRAINING_SEEDS = 2**30  # the seeds of training episodes are below this, and those of evaluation are not


@dataclass(frozen=True)
class Context:
    """An env's device, indices and seed, as `marl.context()` returns them.

    Attributes:
        device: Where the vision model should run: "cpu" or "cuda:N".
        runner_index: Counts from 1, as in RLlib. It is 0 when there are no remote runners.
        env_index: The env's index within its runner.
        num_envs: The number of envs that a `BatchedEnv` must have.
        seed: Differs for every env of a run.
        evaluation: Whether the env was built for evaluation.
        render_gpu: The renderer's index for this runner's GPU, or None if it has no GPU.
        log_dir: The run's folder for logs, or None outside a run.
    """

    device: str = "cpu"
    runner_index: int = 0
    env_index: int = 0
    num_envs: int = 1
    seed: int = 0
    evaluation: bool = False
    render_gpu: int | None = None
    log_dir: Path | None = None
    runner_envs: int | None = None  # on this runner, where `num_envs` is only a shard's


current: ContextVar[Context | None] = ContextVar("marl_context", default=None)
_process: list[Context] = []


def context() -> Context:
    """Returns the `Context` of the env that is being built, reset or stepped.

    Call it from an env's code to get the env's `device`, `seed`, `runner_index`, `env_index` and so on.
    Outside a run, `device` is this process's first visible GPU, or the CPU if there is none.
    """
    if (here := current.get()) is not None:
        return here
    if _process:  # a thread that an env started
        return _process[-1]
    gpus = select_gpus(os.environ.get(VISIBLE), installed_gpus())
    return Context("cuda:0", render_gpu=gpus[0].index) if gpus else Context()


@contextmanager
def entered(here: Context) -> Iterator[None]:
    """Sets this thread's context to `here` for a block."""
    token = current.set(here)
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def process_default(here: Context) -> Iterator[None]:
    """Sets the fallback context, for threads that have none of their own, for a block."""
    _process.append(here)
    try:
        yield
    finally:
        _process[:] = [other for other in _process if other is not here]
