"""Watches a runner's deadlines, its memory, and the processes that its envs start."""

import faulthandler
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from marl.errors import ConfigError
from marl.processes.child_tracker import ChildTracker
from marl.processes.memory import MemoryWatch
from marl.processes.process_state import ProcessStateGuard
from marl.processes.watchdog import Watchdog
from marl.sampling.spec import RunnerSpec

logger = logging.getLogger("marl")
P = ParamSpec("P")
T = TypeVar("T")


class RunnerMonitor:
    """One runner's watchdog, memory watch and child processes."""

    def __init__(self, spec: RunnerSpec, index: int, node_is_full: Callable[[], bool]) -> None:
        settings = spec.settings
        self.replaceable = spec.assignment is None  # the trainer's own process is not
        self.children = ChildTracker(everything=self.replaceable)
        self.state_guard = ProcessStateGuard()
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
        note = spec.crash_note(index) if self.replaceable else None
        limits = (None, None) if settings.local else (settings.step_timeout_s, settings.start_timeout_s)
        self.watchdog = Watchdog(*limits, note)
        self._limit_mb = None if settings.local else settings.runner_memory_limit_mb
        self._watches_memory = self.replaceable or self._limit_mb is not None
        self._memory = MemoryWatch(self.children.tree, self._limit_mb, node_is_full)
        self.recycle_reason = ""  # why the runner should be recycled, if it should
        self.watchdog.chores += [self.children.adopt, self._look_at_memory]
        # The runner's own code is not interrupted: there is nothing smaller than it to restart.
        self.timer = self.watchdog.timer("Its own code", on_expiry=lambda error: None)
        self.watchdog.start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A context for calling envs: deadlines run, and new processes and process settings are the envs'."""
        with self.children.taking(), self.watchdog.armed(), self.state_guard.for_envs():
            yield

    def timed(self, activity: str, function: Callable[P, T]) -> Callable[P, T]:
        """Wraps a function of the runner's own, such as a callback, in the deadline of a step."""

        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            self.timer.start(activity, self.watchdog.step_s)
            try:
                return function(*arguments, **keywords)
            finally:
                self.timer.stop()

        return call

    def check_new_envs(self, name: str) -> None:
        """Refuses a memory limit that new envs already exceed. It would recycle the runner for ever."""
        if again := self.recycle_reason:
            gc.collect()
        used, self.recycle_reason = self._memory.settle() if self._watches_memory else 0, ""
        if used <= (self._limit_mb or used):
            return
        problem = (
            f"With new envs, {name} takes {used:,.0f} MB, above runner_memory_limit_mb={self._limit_mb:g}."
        )
        if not again:
            raise ConfigError(f"{problem} Raise the limit.")
        logger.warning("%s Only a remote runner can be recycled whole: set num_env_runners=1.", problem)
        self._watches_memory = False

    def close(self) -> None:
        """Stops watching."""
        self.watchdog.close()
        self.children.release()

    def _look_at_memory(self) -> None:
        self._memory.look()
        self.recycle_reason = self._memory.excess if self._watches_memory else ""
