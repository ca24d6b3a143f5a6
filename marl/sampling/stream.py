"""`sampling: async`: a sampler that keeps going between the trainer's calls."""

import atexit
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from marl.sampling.acting import Exploration
from marl.sampling.rollout import Rollout
from marl.sampling.sampler import Sampler

CLOSE_WAIT_S = 5.0


class Request(NamedTuple):
    """What the trainer asks a stream for."""

    steps: int  # the env steps that it wants
    timeout_s: float  # how long to wait for them
    oldest_usable: int  # the oldest version of the weights whose steps the next update may use
    allowance: np.ndarray  # by env: how many undelivered steps it may have before it pauses


class Backlog(NamedTuple):
    """The state of a stream after a delivery. An env that is overdue does not count."""

    delivered: np.ndarray  # by env: its steps in this delivery
    version: int  # of the runner's weights
    oldest_version: int  # that any later delivery can have
    has_more: bool  # whether more steps will come without a new allowance
    has_paused: bool  # whether any env has used up its allowance


class Stream:
    """Steps each env as soon as it is ready, and holds the steps until the trainer asks for them.

    One thread at a time drives the sampler: the caller's during `deliver`, and else a background thread.
    """

    def __init__(self, sampler: Sampler, progress: Callable[[], tuple[int, int]]) -> None:
        """`progress` gives the version of the runner's weights, and the env steps of the whole run."""
        self._progress = progress
        self._sampler, self._envs, self._buffer = sampler, sampler.envs, sampler.new_buffer()
        self._task = sampler.rollout_task(self._buffer, None, "first")
        self._allowance = np.zeros(self._envs.num_envs, int)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        atexit.register(self.close)  # torch aborts if a thread is still at work as Python ends

    def deliver(self, request: Request) -> tuple[Rollout, Backlog]:
        """The oldest steps that meet the request, and all that a later update could not use.

        Steps that are too old already are delivered alone, for the trainer to drop. Call `resume` afterwards.
        """
        self.pause()
        if error := self._error:
            self._error = None
            raise error
        self._allowance, deadline = request.allowance, time.monotonic() + request.timeout_s
        while not self._can_meet(request) and time.monotonic() < deadline:
            self._advance()
        buffer, held = self._buffer, self._buffer.steps.copy()
        if buffer.oldest_version() < request.oldest_usable:
            rollout = self._sampler.take(self._task, 0, request.oldest_usable - 1)
        else:
            rollout = self._sampler.take(self._task, request.steps, request.oldest_usable)
        delivered = held - buffer.steps
        self._allowance = self._allowance - delivered
        paused, envs = self._paused(), self._envs
        is_working = envs.busy("step") or envs.busy("reset") or len(envs.ready(paused))
        can_reset = len(self._sampler.supervisor.resettable())
        oldest = int(min(buffer.oldest_version(), self._oldest_under_way()))
        has_more = bool(is_working or can_reset or buffer.steps.any())
        return rollout, Backlog(delivered, self._progress()[0], oldest, has_more, bool(paused))

    def resume(self) -> None:
        """Goes on sampling in the background."""
        self._is_pausing = False
        self._thread = threading.Thread(target=self._run, name="marl-stream", daemon=True)
        self._thread.start()

    def pause(self, timeout_s: float | None = None) -> None:
        """Ends the background thread. Calls that are under way go on, and are received later."""
        if self._thread:
            self._is_pausing = True
            self._envs.interrupt()
            self._thread.join(timeout_s)
            self._thread = None

    def clear(self) -> None:
        """Forgets the undelivered steps, and begins new episodes."""
        self.pause()
        self._sampler.restart()
        self._buffer.clear()

    def close(self) -> None:
        """Stops for good. An env that is still in a call after a few seconds is given up."""
        atexit.unregister(self.close)
        deadline = time.monotonic() + CLOSE_WAIT_S
        self.pause(CLOSE_WAIT_S)
        for worker in self._envs.workers:
            worker.stop_by(deadline)

    def _run(self) -> None:
        try:
            while not self._is_pausing:
                self._advance()
        except BaseException as error:
            self._error = error

    def _advance(self) -> None:
        task = self._task
        (task.version, env_steps), task.paused = self._progress(), self._paused()
        task.exploration = Exploration(self._sampler.rng, env_steps)
        self._sampler.advance(task)

    def _paused(self) -> list[int]:
        return np.flatnonzero(self._buffer.steps >= self._allowance).tolist()

    def _oldest_under_way(self) -> int:
        return min([self._progress()[0], *self._sampler.versions[self._envs.busy("step")]])

    def _can_meet(self, request: Request) -> bool:
        steps = self._buffer.steps.sum()
        is_all_there_is = steps and len(self._paused()) == self._envs.num_envs
        return (
            steps >= request.steps or is_all_there_is
        ) and self._oldest_under_way() > request.oldest_usable
