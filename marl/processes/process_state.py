"""Isolates the trainer from global state that envs change, such as torch's default dtype or grad mode."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Self

import numpy as np
import torch

from marl.processes.signals import keeping_handlers


class ProcessState(NamedTuple):
    """The global settings that libraries often change for a whole process or thread."""

    has_gradients: bool
    dtype: torch.dtype
    device: torch.device
    threads: int
    argv: list[str]

    @classmethod
    def now(cls) -> Self:
        """Reads the current settings."""
        defaults = torch.get_default_dtype(), torch.get_default_device()
        return cls(torch.is_grad_enabled(), *defaults, torch.get_num_threads(), list(sys.argv))

    def apply(self) -> None:
        """Makes these the current settings."""
        if (now := self.now()) == self:
            return
        torch.set_grad_enabled(self.has_gradients)
        torch.set_default_dtype(self.dtype)
        if self.device != now.device:
            torch.set_default_device(None if self.device.type == "cpu" else self.device)
        if self.threads != now.threads:
            torch.set_num_threads(self.threads)
        sys.argv = list(self.argv)


class ProcessStateGuard:
    """Keeps one ProcessState for the trainer and another for the envs, and switches between them."""

    def __init__(self) -> None:
        self._trainer: ProcessState | None = None  # saved while the envs' state is active
        self._changes: dict[str, object] = {}  # the fields that the envs have changed

    @contextmanager
    def for_envs(self) -> Iterator[None]:
        """Switches to the envs' state for a block. Also restores signal handlers and NumPy's error mode."""
        if self._trainer:
            yield
            return
        self._trainer = own = ProcessState.now()
        own._replace(**self._changes).apply()  # type: ignore[arg-type]
        try:
            with keeping_handlers(), np.errstate():
                yield
        finally:
            left, self._trainer = ProcessState.now(), None
            self._changes = {
                key: value for key, value in left._asdict().items() if value != getattr(own, key)
            }
            own.apply()

    @contextmanager
    def for_trainer(self) -> Iterator[None]:
        """Switches back to the trainer's state for a block inside `for_envs`."""
        assert self._trainer is not None
        theirs = ProcessState.now()
        self._trainer.apply()
        try:
            yield
        finally:
            theirs.apply()


@contextmanager
def own_generators(entropy: Sequence[int], device: torch.device) -> Iterator[None]:
    """Seeds the global random generators for a block, then restores them, since envs may use them too."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    on_gpu = torch.cuda.default_generators[device.index :][:1] if device.type == "cuda" else ()
    with ExitStack() as undo:
        for generator in (torch.default_generator, *on_gpu):
            undo.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        yield
