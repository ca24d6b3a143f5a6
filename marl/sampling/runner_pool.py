"""The runners of one role, as the trainer calls them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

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
    # Hears of a runner's models before any result of its is used, and may refuse them.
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
        """Gives every runner this state before it next does anything."""

    @abstractmethod
    def call(
        self,
        calls: Mapping[int, Callable[[Runner], T]],
        timeout_s: float | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> dict[int, T]:
        """Each call's result, by runner. One that is lost is left out; an exception is raised as itself."""

    @abstractmethod
    def submit(self, index: int, function: Callable[[Runner], object]) -> None:
        """Begins a call to a runner that is up and not `awaited`. `poll` gives its result."""

    @abstractmethod
    def awaited(self) -> list[int]:
        """The runners whose submitted calls `poll` has yet to give."""

    @abstractmethod
    def poll(self, patient: bool = True) -> dict[int, Any]:
        """The results of submitted calls that have ended, as `call` gives them. `patient` waits a moment."""

    @abstractmethod
    def stop(self) -> None:
        """Closes the envs, and ends the runners."""

    def ready(self, patient: bool = True) -> list[int]:
        """The runners that can be called, once there is one. `patient` also waits for replacements."""
        return self.up

    def is_stranded(self) -> bool:
        """Whether all are lost, and there has been no room for their replacements."""
        return False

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
        self._results: dict[int, object] = {}

    @property
    def up(self) -> list[int]:
        return list(self.runners)

    def build_envs(self) -> list[Team]:
        return [team for teams in self.each(methodcaller("build_envs")) for team in teams]

    def share(self, state: SharedState) -> None:
        for runner in self.runners.values():
            runner.take_shared(state)

    def call(
        self,
        calls: Mapping[int, Callable[[Runner], T]],
        timeout_s: float | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> dict[int, T]:
        try:
            meanwhile()
            results = {index: function(self.runners[index]) for index, function in calls.items()}
            for index in results:
                self.check_models(index, self.runners[index].models())
            return results
        finally:
            self._log.record(events.drain())

    def submit(self, index: int, function: Callable[[Runner], object]) -> None:
        self._results |= self.call({index: function})

    def awaited(self) -> list[int]:
        return list(self._results)

    def poll(self, patient: bool = True) -> dict[int, Any]:
        results, self._results = self._results, {}
        return results

    def stop(self) -> None:
        while self.runners:
            self.runners.popitem()[1].stop()
