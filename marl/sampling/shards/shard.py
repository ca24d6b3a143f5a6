"""Some of a runner's envs, on a thread of their own."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.processes.watchdog import Overdue
from marl.sampling.acting import Act, Chosen, Exploration
from marl.sampling.rollout import Rollout
from marl.sampling.sampler import Sampler
from marl.sampling.shards.policy import SharedPolicy

T = TypeVar("T")
LEAST_PATIENCE_S = 1.0
Progress = Callable[[], tuple[int, int]]  # the version of the runner's weights, and the run's env steps


class Shard:
    """A sampler, the job that its thread is at, and how that is getting on."""

    def __init__(
        self, sampler_of: Callable[[Act], Sampler], policy: SharedPolicy, own_act: Act, progress: Progress
    ) -> None:
        """`own_act` has a generator of its own, for the groups that play at random."""
        self._policy, self._own_act, self._progress = policy, own_act, progress
        self.sampler = sampler_of(self._act)
        self.job: Future[Any] = Future()
        self.job.set_result(None)
        self.streams = False  # whether its job is to sample at its own pace
        self.unlearned = 0  # the env steps that it has sampled, and that the learner is not done with
        self.version: int | None = None  # of the weights that began the fragment under way
        self._active_at = time.monotonic()
        self._step_seconds: deque[float] = deque([0.0], maxlen=9)

    @property
    def is_overdue(self) -> bool:
        """Whether it has been at one step, reset or restart for far longer than its steps take."""
        usual = statistics.median_high(self._step_seconds.copy())
        return time.monotonic() - self._active_at > max(3 * usual, LEAST_PATIENCE_S)

    def begin(self, job: Callable[[], T]) -> Future[T]:
        """Runs a job on a new thread. The last one must have ended."""
        self.job = in_thread(job)
        return self.job

    def wake(self) -> None:
        """Notes that it goes on after a wait that was not its env's."""
        self._active_at = time.monotonic()

    def fragment(self, steps: int) -> Rollout:
        """Up to `steps` steps an env. It ends early where it would grow stale, and may then be empty."""
        supervisor, workers = self.sampler.supervisor, self.sampler.envs.workers
        # On its env's own thread it spares each step two handovers. A restart needs that thread free.
        is_lent = len(workers) == 1 and not supervisor.is_restarting

        def is_due(taken: int) -> bool:
            if not self.streams or (is_lent and supervisor.is_restarting):
                return True
            # Before a reset too, which may be slow: an episode's last steps must not grow stale behind it.
            return taken > 0 and (not supervisor.can_step or self.version != self._progress()[0])

        collect = partial(self.sampler.collect, steps, self._progress()[1], is_due=is_due)
        try:
            rollout = workers[0].lend(collect).result() if is_lent else collect()
        except Overdue as error:
            supervisor.fail(error)
            return Rollout({}, [], 0)
        if rollout.steps:
            rollout.version = self.version or 0
            self._note_step()
        return rollout

    def _act(self, obs_batch: ObsBatch, memory: np.ndarray, explore: Exploration | None) -> Chosen:
        if not self.streams:
            return self._policy.act_alone(self._own_act, obs_batch, memory, explore)
        if self.version is None:
            self.version = self._progress()[0]
            self.wake()
        else:
            self._note_step()
        return self._policy.act_together(obs_batch, memory, explore)

    def _note_step(self) -> None:
        self._step_seconds.append(time.monotonic() - self._active_at)
        self.wake()


def in_thread(job: Callable[[], T]) -> Future[T]:
    """The future result of a job, on a daemon thread, which cannot keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="marl-shard", daemon=True).start()
    return future
