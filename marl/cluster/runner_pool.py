"""Remote runners: calling them, and replacing those that die, freeze or grow, while the others go on."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, Literal

import ray

from marl.cluster.failure import Failure, crash_reason
from marl.cluster.model_server import ModelServers
from marl.cluster.process_setup import SCHEDULING_TIMEOUT_S
from marl.errors import EnvError, PlacementError
from marl.processes import events
from marl.processes.backoff import PROGRESS_STEPS, pause_after
from marl.runs.event_log import EventLog
from marl.sampling.spec import Answer, RunnerSpec

STOP_TIMEOUT_S = 20
REJOIN_WAIT_S = 30  # how long a call to all runners waits for a replacement that Ray has not started


@dataclass
class RunnerHandle:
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


class RunnerPool:
    def __init__(
        self,
        count: int,
        launch: Callable[[int], Any],
        spec: RunnerSpec,
        servers: ModelServers,
        event_log: EventLog,
        max_restarts: int,
    ) -> None:
        self.handles = [
            RunnerHandle(index, f"{spec.role.capitalize()} {index}") for index in range(1, count + 1)
        ]
        self._launch, self._spec, self._servers, self._event_log = launch, spec, servers, event_log
        self._max_restarts, self._running = max_restarts, False
        self._shared: dict[str, tuple[int, Any]] = {}
        self.arrivals = 0
        self._advance()

    @property
    def up(self) -> list[RunnerHandle]:
        return [handle for handle in self.handles if handle.stage == "up"]

    def share(self, state: Mapping[str, Any]) -> None:
        """Each call brings its runner what it lacks of this, so none can act on older weights."""
        for key, value in state.items():
            self._shared[key] = self._shared.get(key, (0, None))[0] + 1, value

    def wait_until(self, *stages: str) -> None:
        """At launch, for all of them."""
        while any(handle.stage not in stages for handle in self.handles):
            self._wait([])
            self._check_scheduled()
        self._running = stages == ("up",)

    def is_stranded(self) -> bool:
        """Whether all are lost, and Ray has had no room for their replacements."""
        self._advance()
        while not self.up and any(map(_is_expected, self.handles)):
            self._wait([])
        return not self.up

    def ready(self, patient: bool) -> list[int]:
        """The runners that can be called, once there is one. `patient` also waits for replacements."""
        self._advance()
        while not self.up or (patient and any(map(_is_expected, self.handles))):
            self._wait([])
            if not self.up and all(handle.stage == "starting" for handle in self.handles):
                self._check_scheduled()
        return [handle.index for handle in self.up]

    def call(
        self,
        calls: Mapping[int, Callable[[Any], Any]],
        timeout_s: float | None,
        meanwhile: Callable[[], object],
    ) -> dict[int, Any]:
        """By runner. One that is lost on the way is left out, and is being replaced."""
        handles = [handle for handle in self.up if handle.index in calls]
        flying = {self._send(handle, calls[handle.index], self._shared): handle for handle in handles}
        meanwhile()
        results, deadline = {}, time.monotonic() + (timeout_s or float("inf"))
        while flying and time.monotonic() < deadline:
            for pending in self._wait(list(flying)):
                handle = flying.pop(pending)
                if (answer := self._receive(handle, pending)) is not None:
                    if isinstance(answer.value, Failure) and answer.value.gave_up and handle.proven:
                        # The process itself may be spoiled, as it is after some CUDA errors.
                        self._lose(handle, answer.value.summary, answer.value)
                        continue
                    results[handle.index] = answer.value
                    self._take_stock(handle, answer)
        for value in results.values():
            if isinstance(value, Failure):
                value.throw()
        return dict(sorted(results.items()))

    def stop(self) -> None:
        if ray.is_initialized():
            closing = [handle for handle in self.handles if handle.stage not in ("vacant", "starting")]
            if pending := [handle.actor.stop.remote() for handle in closing]:
                ray.wait(pending, num_returns=len(pending), timeout=STOP_TIMEOUT_S)
            for handle in self.handles:
                if handle.actor is not None:
                    ray.kill(handle.actor)  # the reaper ends what it leaves
        self.handles = []

    def _send(
        self, handle: RunnerHandle, function: Callable[[Any], Any], shared: Mapping[str, tuple[int, Any]]
    ) -> Any:
        state = {key: value for key, (serial, value) in shared.items() if handle.has.get(key) != serial}
        handle.has |= {key: serial for key, (serial, _) in shared.items()}
        return handle.actor.answer.options(enable_task_events=False).remote(function, state)

    def _receive(self, handle: RunnerHandle, pending: Any) -> Answer | None:
        try:
            answer = ray.get(pending)
        except ray.exceptions.RayTaskError as error:  # the call or its result would not pickle
            raise error.cause from error
        except ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False) and not self._running:
                cause = str(error).strip().splitlines()[-1]
                raise EnvError(f"{handle.name} could not be set up. {cause}") from error
            self._lose(handle, crash_reason(self._spec.crash_reason(handle.index)) or _cause_of_death(error))
            return None
        self._event_log.record(answer.events)
        return answer

    def _take_stock(self, handle: RunnerHandle, answer: Answer) -> None:
        handle.steps += answer.steps
        if answer.episodes or handle.steps > PROGRESS_STEPS * self._spec.plan.request.envs:
            handle.failures, handle.proven = 0, True
        if answer.recycle_reason:
            self._event_log.note(
                "runner_recycled", f"{handle.name} is recycled. {answer.recycle_reason}", runner=handle.index
            )
            self._enter(handle, "stopping", handle.actor.stop.remote())
        elif answer.held_up:
            self._enter(handle, "mending", self._send(handle, methodcaller("mend"), {}))

    def _wait(self, others: list[Any]) -> list[Any]:
        """For a moment, or until one of `others` or of the replacements is done."""
        pending = others + [handle.pending for handle in self.handles if handle.pending is not None]
        done = ray.wait(pending, timeout=0.2)[0] if pending else []
        if not pending:
            time.sleep(0.05)
        self._advance()
        return [each for each in done if each in others]

    def _advance(self) -> None:
        for handle in [handle for handle in self.handles if handle.stage != "up"]:
            if handle.stage == "vacant":
                if time.monotonic() >= handle.since:
                    handle.actor, handle.lives, handle.steps, handle.has = (
                        self._launch(handle.index),
                        handle.lives + 1,
                        0,
                        {},
                    )
                    self._enter(handle, "starting", self._send(handle, methodcaller("whereabouts"), {}))
                continue
            done = bool(ray.wait([handle.pending], timeout=0)[0])
            if handle.stage == "stopping":
                if done or time.monotonic() > handle.since + STOP_TIMEOUT_S:
                    self._vacate(handle, 0)
            elif done and (answer := self._receive(handle, handle.pending)) is not None:
                self._promote(handle, answer.value)

    def _promote(self, handle: RunnerHandle, value: Any) -> None:
        if isinstance(value, Failure):
            if not self._running:
                value.throw()
            handle.failures = max(handle.failures, self._max_restarts - 1)  # it has had several tries already
            self._lose(handle, f"Its envs did not start. {value.summary}", value)
        elif handle.stage == "starting":
            line = self._servers.line_for(handle.name.lower(), *value)
            # A new life must not play the last one's episodes again.
            salt = [handle.lives, self._shared.get("weights", (0, None))[0]] if self._running else []
            early = {key: self._shared[key] for key in self._shared.keys() & {"perception"}}
            self._enter(handle, "building", self._send(handle, methodcaller("make_env", line, salt), early))
        else:
            handle.teams, self.arrivals = value or handle.teams, self.arrivals + 1
            self._enter(handle, "up", None)

    def _lose(self, handle: RunnerHandle, cause: str, failure: Failure | None = None) -> None:
        handle.failures += 1
        given_up = handle.failures > (self._max_restarts if self._running else min(self._max_restarts, 2))
        self._vacate(handle, pause_after(handle.failures))
        if given_up:
            often = "again and again with no progress" if handle.failures > 1 else "once"
            error = EnvError(f"{handle.name} was lost {often} (max_restarts={self._max_restarts}). {cause}")
            raise error from (failure.origin() if failure else None)
        message = f"{handle.name} is replaced. {events.cause_of(EnvError(cause))}"
        self._event_log.note("runner_restart", message, runner=handle.index)

    def _vacate(self, handle: RunnerHandle, pause_s: float) -> None:
        ray.kill(handle.actor)
        self._enter(handle, "vacant", None)
        handle.proven = False
        handle.actor, handle.since = None, time.monotonic() + pause_s

    def _enter(self, handle: RunnerHandle, stage: Any, pending: Any) -> None:
        handle.stage, handle.pending, handle.since = stage, pending, time.monotonic()

    def _check_scheduled(self) -> None:
        now = time.monotonic()
        if late := [
            s for s in self.handles if s.stage == "starting" and now - s.since > SCHEDULING_TIMEOUT_S
        ]:
            raise (EnvError if self._running else PlacementError)(
                f"Ray did not start {len(late)} of the runners in {SCHEDULING_TIMEOUT_S} s. A node may "
                f"be lost, or others may hold parts of the cards. Free: {ray.available_resources()}."
            )


def _is_expected(handle: RunnerHandle) -> bool:
    return handle.stage != "up" and not (
        handle.stage == "starting" and time.monotonic() > handle.since + REJOIN_WAIT_S
    )


def _cause_of_death(error: Exception) -> str:
    text = str(error).lower()
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "Ray killed it, as its node ran out of memory."
    if "node has died" in text or "node was terminated" in text:
        return "Its node was lost."
    return "Its process died: it was killed, or native code in an env or a model crashed."
