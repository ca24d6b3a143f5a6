"""The runners of one role, as the trainer calls them."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from operator import methodcaller
from typing import TypeVar

from marl.envs.specs.groups import Team
from marl.perception.loading import Uses
from marl.processes import events
from marl.runs.event_log import EventLog
from marl.sampling.runner import Runner, SharedState

T = TypeVar("T")


class RunnerPool(ABC):
    """Runners by index, in this process or in others."""

    size: int
    is_remote = False
    arrivals = 0  # grows whenever a runner joins
    # Gets a runner's vision models before any of that runner's results is used, and may refuse them.
    check_models: Callable[[int, Uses], None] = staticmethod(lambda index, uses: None)

    @property
    @abstractmethod
    def up(self) -> list[int]:
        """The runners that can be called now."""

    @abstractmethod
    def build_envs(self) -> list[Team]:
        """Returns the team of each runner's training and evaluation envs, once all are built."""

    @abstractmethod
    def share(self, state: SharedState) -> None:
        """Sends every runner this state, which it applies before its next call."""

    @abstractmethod
    def submit(self, index: int, function: Callable[[Runner], T]) -> Future[T]:
        """Begins a call to a runner that is up. Its future is cancelled if the runner is lost."""

    def poll(self) -> None:  # noqa: B027
        """Waits a moment or until a call has ended, and settles the futures of those that have."""

    @abstractmethod
    def stop(self) -> None:
        """Closes the envs, and ends the runners."""

    def ready(self, wait: bool = True) -> list[int]:
        """The runners that can be called, once there is one. `wait` also waits for replacements."""
        return self.up

    def is_stranded(self) -> bool:
        """Whether all are lost, and there has been no room for their replacements."""
        return False

    def results(
        self, calls: dict[int, Future[T]], wait_for_all: bool = True, timeout_s: float | None = None
    ) -> dict[int, T]:
        """Removes the calls that have ended from `calls`, and returns their results in order of the runners.

        It waits for all of them, or else for the first. A lost runner is left out, and an error is raised.
        """
        deadline, enough = time.monotonic() + (timeout_s or math.inf), all if wait_for_all else any
        while not enough(call.done() for call in calls.values()) and time.monotonic() < deadline:
            self.poll()
        ended = {index: calls.pop(index) for index in sorted(calls) if calls[index].done()}
        return {index: call.result() for index, call in ended.items() if not call.cancelled()}

    def call(
        self, calls: Mapping[int, Callable[[Runner], T]], timeout_s: float | None = None
    ) -> dict[int, T]:
        """The `results` of a function for each of these runners, if it is up."""
        begun = {index: self.submit(index, calls[index]) for index in self.up if index in calls}
        return self.results(begun, timeout_s=timeout_s)

    def each(
        self,
        function: Callable[[Runner], T],
        only: Container[int] | None = None,
        timeout_s: float | None = None,
    ) -> list[T]:
        """The function's result on each runner. It is tried again if all of them are lost on the way."""
        while True:
            chosen = [index for index in self.ready() if only is None or index in only]
            results = self.call(dict.fromkeys(chosen, function), timeout_s)
            if results or timeout_s or not chosen:
                return list(results.values())

    def map_seeds(self, work: Callable[[list[int], Runner], T], seeds: Sequence[int]) -> list[T]:
        """The result of each runner's share of the seeds. A lost runner's share is divided again."""
        results: list[T] = []
        while seeds:
            ready = self.ready()
            shares = {index: list(seeds[place :: len(ready)]) for place, index in enumerate(ready)}
            done = self.call({index: partial(work, share) for index, share in shares.items()})
            results += done.values()
            seeds = [seed for index, share in shares.items() if index not in done for seed in share]
        return results


class LocalRunnerPool(RunnerPool):
    """Runners in this process. A `count` of 0 gives the trainer's own, runner 0."""

    def __init__(self, count: int, create: Callable[[int], Runner], log: EventLog) -> None:
        # Numbered as they would be remotely, so that a seed gives the same run.
        self.runners = {index: create(index) for index in range(min(count, 1), count + 1)}
        self.size, self._log = len(self.runners), log

    @property
    def up(self) -> list[int]:
        return list(self.runners)

    def build_envs(self) -> list[Team]:
        return [team for teams in self.each(methodcaller("build_envs")) for team in teams]

    def share(self, state: SharedState) -> None:
        for runner in self.runners.values():
            runner.take_shared(state)

    def submit(self, index: int, function: Callable[[Runner], T]) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(function(self.runners[index]))
            self.check_models(index, self.runners[index].models())
        finally:
            self._log.record(events.drain())
        return future

    def stop(self) -> None:
        while self.runners:
            self.runners.popitem()[1].stop()
