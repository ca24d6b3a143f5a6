"""What watches over a runner: its deadlines, its memory, and the processes that its envs start."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from marl.cluster.startup import node_is_full
from marl.config.settings import Settings
from marl.errors import ConfigError
from marl.processes.child_tracker import ChildTracker
from marl.processes.memory import MemoryWatch
from marl.processes.watchdog import Watchdog
from marl.sampling.spec import RunnerSpec

logger = logging.getLogger("marl")
T = TypeVar("T")


class RunnerMonitor:
    def __init__(self, settings: Settings, spec: RunnerSpec, index: int) -> None:
        self.replaceable = spec.assignment is None  # the trainer's own process is not
        self.children = ChildTracker(everything=self.replaceable)
        note = spec.crash_reason(index) if self.replaceable else None
        limits = (None, None) if settings.local else (settings.step_timeout_s, settings.start_timeout_s)
        self.watchdog = Watchdog(*limits, note)
        self._limit_mb = None if settings.local else settings.runner_memory_limit_mb
        self._watching = self.replaceable or self._limit_mb is not None
        self._memory = MemoryWatch(self.children.tree, self._limit_mb, node_is_full)
        self.watchdog.chores += [self.children.adopt, self._memory.look]
        # The runner's own code is not interrupted: there is nothing smaller than it to restart.
        self._timer = self.watchdog.timer("Its own code", on_expiry=lambda error: None)
        self.watchdog.start()

    @property
    def recycle_reason(self) -> str:
        """Why the runner should be recycled, if it should."""
        return self._memory.excess if self._watching else ""

    @contextmanager
    def attending(self) -> Iterator[None]:
        """For all code that calls envs."""
        with self.children.taking(), self.watchdog.armed():
            yield

    def timed(self, activity: str, function: Callable[..., T]) -> Callable[..., T]:
        """For what a runner does between its envs' calls."""

        def call(*arguments: Any, **keywords: Any) -> T:
            self._timer.start(activity, self.watchdog.step_s)
            try:
                return function(*arguments, **keywords)
            finally:
                self._timer.stop()

        return call

    def settle(self, name: str) -> None:
        """Call with new envs. A limit that they already exceed would recycle the runner for ever."""
        if again := self.recycle_reason:
            gc.collect()
        if not self._watching or (used := self._memory.settle()) <= (self._limit_mb or used):
            return
        problem = (
            f"With new envs, {name} takes {used:,.0f} MB, above runner_memory_limit_mb={self._limit_mb:g}."
        )
        if not again:
            raise ConfigError(f"{problem} Raise the limit.")
        logger.warning("%s Only a remote runner can be recycled whole: set num_env_runners=1.", problem)
        self._watching = False

    def close(self) -> None:
        self.watchdog.close()
        self.children.release()
