"""Remote runners: calling them, and replacing those that die, freeze or grow, while the others go on."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, Literal

import ray

from marl.errors import EnvError, PlacementError
from marl.faults import events
from marl.faults.backoff import PROGRESS_STEPS, pause_after
from marl.faults.journal import Journal
from marl.rllib.failure import Failure, last_words
from marl.rllib.model_server import ModelServers
from marl.rllib.runner_envs import Answer, Briefing
from marl.rllib.site import SCHEDULING_TIMEOUT_S

STOP_TIMEOUT_S = 20
REJOIN_WAIT_S = 30  # how long a call to all runners waits for a replacement that Ray has not started


@dataclass
class Seat:
    """One runner's place, through all the processes that fill it."""

    index: int
    name: str
    stage: Literal["vacant", "starting", "building", "up", "mending", "stopping"] = "vacant"
    actor: Any = None
    pending: Any = None  # the call that ends this stage
    since: float = 0.0  # when the stage began; for a vacant seat, when it may end
    lives: int = 0
    failures: int = 0  # in a row, with no progress between them
    steps: int = 0  # in this life
    proven: bool = False  # this life has made progress
    has: dict[str, int] = field(default_factory=dict)  # the serial number of each part of the shared state
    teams: list[Any] = field(default_factory=list)


class Fleet:
    def __init__(
        self,
        count: int,
        launch: Callable[[int], Any],
        briefing: Briefing,
        servers: ModelServers,
        journal: Journal,
        max_restarts: int,
    ) -> None:
        self.seats = [Seat(index, f"{briefing.role.capitalize()} {index}") for index in range(1, count + 1)]
        self._launch, self._briefing, self._servers, self._journal = launch, briefing, servers, journal
        self._max_restarts, self._running = max_restarts, False
        self._shared: dict[str, tuple[int, Any]] = {}
        self.arrivals = 0
        self._advance()

    @property
    def up(self) -> list[Seat]:
        return [seat for seat in self.seats if seat.stage == "up"]

    def share(self, state: Mapping[str, Any]) -> None:
        """Each call brings its runner what it lacks of this, so none can act on older weights."""
        for key, value in state.items():
            self._shared[key] = self._shared.get(key, (0, None))[0] + 1, value

    def wait_until(self, *stages: str) -> None:
        """At launch, for all of them."""
        while any(seat.stage not in stages for seat in self.seats):
            self._wait([])
            self._check_scheduled()
        self._running = stages == ("up",)

    def is_stranded(self) -> bool:
        """Whether all are lost, and Ray has had no room for their replacements."""
        self._advance()
        while not self.up and any(map(_is_expected, self.seats)):
            self._wait([])
        return not self.up

    def ready(self, patient: bool) -> list[int]:
        """The runners that can be called, once there is one. `patient` also waits for replacements."""
        self._advance()
        while not self.up or (patient and any(map(_is_expected, self.seats))):
            self._wait([])
            if not self.up and all(seat.stage == "starting" for seat in self.seats):
                self._check_scheduled()
        return [seat.index for seat in self.up]

    def call(
        self,
        calls: Mapping[int, Callable[[Any], Any]],
        timeout_s: float | None,
        meanwhile: Callable[[], object],
    ) -> dict[int, Any]:
        """By runner. One that is lost on the way is left out, and is being replaced."""
        seats = [seat for seat in self.up if seat.index in calls]
        flying = {self._send(seat, calls[seat.index], self._shared): seat for seat in seats}
        meanwhile()
        results, deadline = {}, time.monotonic() + (timeout_s or float("inf"))
        while flying and time.monotonic() < deadline:
            for pending in self._wait(list(flying)):
                seat = flying.pop(pending)
                if (answer := self._receive(seat, pending)) is not None:
                    if isinstance(answer.value, Failure) and answer.value.gave_up and seat.proven:
                        # The process itself may be spoiled, as it is after some CUDA errors.
                        self._lose(seat, answer.value.summary, answer.value)
                        continue
                    results[seat.index] = answer.value
                    self._take_stock(seat, answer)
        for value in results.values():
            if isinstance(value, Failure):
                value.throw()
        return dict(sorted(results.items()))

    def stop(self) -> None:
        if ray.is_initialized():
            closing = [seat for seat in self.seats if seat.stage not in ("vacant", "starting")]
            if pending := [seat.actor.stop.remote() for seat in closing]:
                ray.wait(pending, num_returns=len(pending), timeout=STOP_TIMEOUT_S)
            for seat in self.seats:
                if seat.actor is not None:
                    ray.kill(seat.actor)  # the reaper ends what it leaves
        self.seats = []

    def _send(self, seat: Seat, function: Callable[[Any], Any], shared: Mapping[str, tuple[int, Any]]) -> Any:
        state = {key: value for key, (serial, value) in shared.items() if seat.has.get(key) != serial}
        seat.has |= {key: serial for key, (serial, _) in shared.items()}
        return seat.actor.answer.options(enable_task_events=False).remote(function, state)

    def _receive(self, seat: Seat, pending: Any) -> Answer | None:
        try:
            answer = ray.get(pending)
        except ray.exceptions.RayTaskError as error:  # the call or its result would not pickle
            raise error.cause from error
        except ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False) and not self._running:
                cause = str(error).strip().splitlines()[-1]
                raise EnvError(f"{seat.name} could not be set up. {cause}") from error
            self._lose(seat, last_words(self._briefing.last_words(seat.index)) or _cause_of_death(error))
            return None
        self._journal.record(answer.events)
        return answer

    def _take_stock(self, seat: Seat, answer: Answer) -> None:
        seat.steps += answer.steps
        if answer.episodes or seat.steps > PROGRESS_STEPS * self._briefing.plan.request.envs:
            seat.failures, seat.proven = 0, True
        if answer.worn:
            self._journal.note(
                "runner_recycled", f"{seat.name} is recycled. {answer.worn}", runner=seat.index
            )
            self._enter(seat, "stopping", seat.actor.stop.remote())
        elif answer.held_up:
            self._enter(seat, "mending", self._send(seat, methodcaller("mend"), {}))

    def _wait(self, others: list[Any]) -> list[Any]:
        """For a moment, or until one of `others` or of the replacements is done."""
        pending = others + [seat.pending for seat in self.seats if seat.pending is not None]
        done = ray.wait(pending, timeout=0.2)[0] if pending else []
        if not pending:
            time.sleep(0.05)
        self._advance()
        return [each for each in done if each in others]

    def _advance(self) -> None:
        for seat in [seat for seat in self.seats if seat.stage != "up"]:
            if seat.stage == "vacant":
                if time.monotonic() >= seat.since:
                    seat.actor, seat.lives, seat.steps, seat.has = (
                        self._launch(seat.index),
                        seat.lives + 1,
                        0,
                        {},
                    )
                    self._enter(seat, "starting", self._send(seat, methodcaller("whereabouts"), {}))
                continue
            done = bool(ray.wait([seat.pending], timeout=0)[0])
            if seat.stage == "stopping":
                if done or time.monotonic() > seat.since + STOP_TIMEOUT_S:
                    self._vacate(seat, 0)
            elif done and (answer := self._receive(seat, seat.pending)) is not None:
                self._promote(seat, answer.value)

    def _promote(self, seat: Seat, value: Any) -> None:
        if isinstance(value, Failure):
            if not self._running:
                value.throw()
            seat.failures = max(seat.failures, self._max_restarts - 1)  # it has had several tries already
            self._lose(seat, f"Its envs did not start. {value.summary}", value)
        elif seat.stage == "starting":
            line = self._servers.line_for(seat.name.lower(), *value)
            # A new life must not play the last one's episodes again.
            salt = [seat.lives, self._shared.get("weights", (0, None))[0]] if self._running else []
            early = {key: self._shared[key] for key in self._shared.keys() & {"perception"}}
            self._enter(seat, "building", self._send(seat, methodcaller("make_env", line, salt), early))
        else:
            seat.teams, self.arrivals = value or seat.teams, self.arrivals + 1
            self._enter(seat, "up", None)

    def _lose(self, seat: Seat, cause: str, failure: Failure | None = None) -> None:
        seat.failures += 1
        given_up = seat.failures > (self._max_restarts if self._running else min(self._max_restarts, 2))
        self._vacate(seat, pause_after(seat.failures))
        if given_up:
            often = "again and again with no progress" if seat.failures > 1 else "once"
            error = EnvError(f"{seat.name} was lost {often} (max_restarts={self._max_restarts}). {cause}")
            raise error from (failure.origin() if failure else None)
        message = f"{seat.name} is replaced. {events.cause_of(EnvError(cause))}"
        self._journal.note("runner_restart", message, runner=seat.index)

    def _vacate(self, seat: Seat, pause_s: float) -> None:
        ray.kill(seat.actor)
        self._enter(seat, "vacant", None)
        seat.proven = False
        seat.actor, seat.since = None, time.monotonic() + pause_s

    def _enter(self, seat: Seat, stage: Any, pending: Any) -> None:
        seat.stage, seat.pending, seat.since = stage, pending, time.monotonic()

    def _check_scheduled(self) -> None:
        now = time.monotonic()
        if late := [s for s in self.seats if s.stage == "starting" and now - s.since > SCHEDULING_TIMEOUT_S]:
            raise (EnvError if self._running else PlacementError)(
                f"Ray did not start {len(late)} of the runners in {SCHEDULING_TIMEOUT_S} s. A node may "
                f"be lost, or others may hold parts of the cards. Free: {ray.available_resources()}."
            )


def _is_expected(seat: Seat) -> bool:
    return seat.stage != "up" and not (
        seat.stage == "starting" and time.monotonic() > seat.since + REJOIN_WAIT_S
    )


def _cause_of_death(error: Exception) -> str:
    text = str(error).lower()
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "Ray killed it, as its node ran out of memory."
    if "node has died" in text or "node was terminated" in text:
        return "Its node was lost."
    return "Its process died: it was killed, or native code in an env or a model crashed."
