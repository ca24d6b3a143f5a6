"""Remote runners: calling them, and replacing those that die, freeze or grow, while the others go on."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, Literal, NamedTuple, TypeVar

import ray
from ray.actor import ActorHandle

from marl.cluster import startup
from marl.cluster.failure import Failure, crash_reason, unwrap
from marl.cluster.model_server import ModelServers
from marl.cluster.scheduling import SCHEDULING_TIMEOUT_S
from marl.cluster.shipping import ONLY_CODE
from marl.envs.specs.groups import Team
from marl.errors import EnvError, PlacementError
from marl.perception.loading import Uses
from marl.processes import events
from marl.processes.backoff import PROGRESS_STEPS, pause_after
from marl.runs.event_log import EventLog
from marl.sampling.runner import Runner, SharedState
from marl.sampling.runner_pool import RunnerPool
from marl.sampling.spec import RunnerSpec

T = TypeVar("T")
Stage = Literal["vacant", "starting", "building", "up", "restarting", "stopping"]
STOP_TIMEOUT_S = 20
REJOIN_WAIT_S = 30  # how long a call to all runners waits for a replacement that Ray has not started


class Reply(NamedTuple):
    """What a remote runner returns from any call."""

    value: Any  # the call's result, or a Failure
    events: list[events.Event]
    steps: int  # taken during this call
    episodes: int
    recycle_reason: str
    awaits_restart: bool  # of its envs, for so long that it should sit out
    models: Uses


@dataclass
class RunnerHandle:
    """One runner's state, through all the processes that serve as it."""

    index: int
    name: str
    stage: Stage = "vacant"
    actor: ActorHandle = None
    pending: ray.ObjectRef = None  # the call that ends this stage
    calls: dict[ray.ObjectRef, Future[Any]] = field(default_factory=dict)  # open ones, while it is up
    since: float = 0.0  # when the stage began; while vacant, when it may end
    launches: int = 0
    failures: int = 0  # in a row, with no progress between them
    steps: int = 0  # of this process
    progressed: bool = False  # whether this process has made progress
    serials: Counter[str] = field(default_factory=Counter)  # of the parts of the shared state that it has
    teams: list[Team] = field(default_factory=list)

    def enter(self, stage: Stage, pending: ray.ObjectRef = None) -> None:
        """Begins a stage, which lasts until `pending` is done. Any open calls are lost."""
        self.stage, self.pending, self.since = stage, pending, time.monotonic()
        while self.calls:
            self.calls.popitem()[1].cancel()

    def is_unscheduled_after(self, seconds: float) -> bool:
        """Whether Ray has still not started its process."""
        return self.stage == "starting" and time.monotonic() > self.since + seconds

    def vacate(self, pause_s: float) -> None:
        """Kills its process. The next starts after the pause."""
        ray.kill(self.actor)
        self.enter("vacant")
        self.actor, self.progressed = None, False
        self.since += pause_s


class RemoteRunnerPool(RunnerPool):
    """Runners as Ray actors, which `launch` starts. The constructor returns before Ray has scheduled them."""

    is_remote = True

    def __init__(
        self,
        count: int,
        launch: Callable[[int], ActorHandle],
        spec: RunnerSpec,
        servers: ModelServers,
        log: EventLog,
    ) -> None:
        self.size, self._launch, self._spec, self._servers, self._log = count, launch, spec, servers, log
        self._handles = [RunnerHandle(i, f"{spec.role.capitalize()} {i}") for i in range(1, count + 1)]
        self._max_restarts = spec.settings.max_restarts
        self._running = False  # whether all have been up once
        self._shared: dict[str, object] = {}
        self._serials: Counter[str] = Counter()  # how often each part has been shared
        self._advance()

    @property
    def up(self) -> list[int]:
        return [handle.index for handle in self._handles if handle.stage == "up"]

    def wait_until(self, *stages: Stage) -> None:
        """Returns once every runner is in one of these stages. It is used only at launch."""
        while any(handle.stage not in stages for handle in self._handles):
            self.poll()
            self._check_scheduled()

    def build_envs(self) -> list[Team]:
        self.wait_until("up")
        self._running = True
        return [team for handle in self._handles for team in handle.teams]

    def share(self, state: SharedState) -> None:
        # Each call brings its runner what it lacks of this, so none can act on older weights.
        self._shared.update(state)
        self._serials.update(state.keys())

    def is_stranded(self) -> bool:
        self._advance()
        while not self.up and self._expects_any():
            self.poll()
        return not self.up

    def ready(self, wait: bool = True) -> list[int]:
        self._advance()
        while not self.up or (wait and self._expects_any()):
            self.poll()
            if all(handle.stage == "starting" for handle in self._handles):
                self._check_scheduled()
        return self.up

    def submit(self, index: int, function: Callable[[Runner], T]) -> Future[T]:
        handle, future = self._handles[index - 1], Future[T]()
        handle.calls[self._send(handle, function, self._shared)] = future
        return future

    def poll(self) -> None:
        pending = [each for handle in self._handles for each in (*handle.calls, handle.pending) if each]
        if pending:
            ray.wait(pending, timeout=0.2)
        else:
            time.sleep(0.05)
        for handle in self._handles:
            while handle.calls and _is_done(oldest := next(iter(handle.calls))):
                self._settle(handle, oldest, handle.calls.pop(oldest))
        self._advance()

    def stop(self) -> None:
        if ray.is_initialized():
            closing = [handle for handle in self._handles if handle.stage not in ("vacant", "starting")]
            if pending := [handle.actor.stop.remote() for handle in closing]:
                ray.wait(pending, num_returns=len(pending), timeout=STOP_TIMEOUT_S)
            for handle in self._handles:
                if handle.actor is not None:
                    ray.kill(handle.actor)  # the reaper ends what it leaves
        self._handles = []

    def _send(
        self, handle: RunnerHandle, function: Callable[[Runner], object], parts: Iterable[str] = ()
    ) -> ray.ObjectRef:
        """Calls the runner, with whichever of these `parts` of the shared state it lacks."""
        state = {part: self._shared[part] for part in parts if handle.serials[part] != self._serials[part]}
        for part in state:
            handle.serials[part] = self._serials[part]
        return handle.actor.reply.options(enable_task_events=False).remote(function, state)

    def _settle(self, handle: RunnerHandle, pending: ray.ObjectRef, future: Future[Any]) -> None:
        """Gives the future the outcome of a call that has ended, or cancels it if the runner is lost."""
        try:
            if (reply := self._receive(handle, pending)) is None:
                return
            if isinstance(reply.value, Failure) and reply.value.gave_up and handle.progressed:
                # The process itself may be spoiled, as it is after some CUDA errors.
                self._replace(handle, reply.value.summary, reply.value)
                return
            self._note_reply(handle, reply)
            try:
                future.set_result(unwrap(reply.value))
            except Exception as error:
                future.set_exception(error)
        finally:
            future.cancel()  # which does nothing to one that is settled

    def _receive(self, handle: RunnerHandle, pending: ray.ObjectRef) -> Reply | None:
        """The reply to a call that has ended, or None if the runner is lost."""
        try:
            reply = ray.get(pending)
        except ray.exceptions.RayTaskError as error:  # the call or its result would not pickle
            raise error.cause from error
        except ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False) and not self._running:
                cause = str(error).strip().splitlines()[-1]
                hint = f" {ONLY_CODE}" if startup.sent() else ""
                raise EnvError(f"{handle.name} could not be set up. {cause}{hint}") from error
            self._replace(handle, crash_reason(self._spec.crash_note(handle.index)) or _cause_of_death(error))
            return None
        self._log.record(reply.events)
        self.check_models(handle.index, reply.models)
        return reply

    def _note_reply(self, handle: RunnerHandle, reply: Reply) -> None:
        handle.steps += reply.steps
        if reply.episodes or handle.steps > PROGRESS_STEPS * self._spec.plan.request.envs:
            handle.failures, handle.progressed = 0, True
        if reply.recycle_reason:
            message = f"{handle.name} is recycled. {reply.recycle_reason}"
            self._log.note("runner_recycled", message, runner=handle.index)
            handle.enter("stopping", handle.actor.stop.remote())
        elif reply.awaits_restart:
            handle.enter("restarting", self._send(handle, methodcaller("finish_restarts")))

    def _advance(self) -> None:
        """Moves each runner that is not up on to its next stage, if its present one is over."""
        for handle in self._handles:
            if handle.stage == "vacant":
                if time.monotonic() >= handle.since:
                    handle.actor, handle.steps, handle.serials = self._launch(handle.index), 0, Counter()
                    handle.launches += 1
                    handle.enter("starting", self._send(handle, location))
            elif handle.stage == "stopping":
                if _is_done(handle.pending) or time.monotonic() > handle.since + STOP_TIMEOUT_S:
                    handle.vacate(0)
            elif handle.stage != "up" and _is_done(handle.pending):
                self._end_stage(handle)

    def _end_stage(self, handle: RunnerHandle) -> None:
        if (reply := self._receive(handle, handle.pending)) is None:
            return
        if isinstance(failure := reply.value, Failure):
            if not self._running:
                failure.throw()
            handle.failures = max(handle.failures, self._max_restarts - 1)  # it has had several tries already
            self._replace(handle, f"Its envs did not start. {failure.summary}", failure)
        elif handle.stage == "starting":
            client = self._servers.client_for(handle.name.lower(), *reply.value)
            # A replacement must not play its predecessor's episodes again.
            salt = [handle.launches, self._serials["weights"]] if self._running else []
            build = methodcaller("build_envs", client, salt)
            handle.enter("building", self._send(handle, build, ["perception"]))
        else:
            handle.teams = reply.value or handle.teams
            self.arrivals += 1
            handle.enter("up")

    def _replace(self, handle: RunnerHandle, cause: str, failure: Failure | None = None) -> None:
        handle.failures += 1
        handle.vacate(pause_after(handle.failures))
        if handle.failures > (self._max_restarts if self._running else min(self._max_restarts, 2)):
            often = "again and again with no progress" if handle.failures > 1 else "once"
            error = EnvError(f"{handle.name} was lost {often} (max_restarts={self._max_restarts}). {cause}")
            raise error from (failure.origin() if failure else None)
        message = f"{handle.name} is replaced. {events.cause_of(EnvError(cause))}"
        self._log.note("runner_restart", message, runner=handle.index)

    def _expects_any(self) -> bool:
        """Whether a runner that is not up is worth waiting for."""
        down = (handle for handle in self._handles if handle.stage != "up")
        return any(not handle.is_unscheduled_after(REJOIN_WAIT_S) for handle in down)

    def _check_scheduled(self) -> None:
        if late := sum(handle.is_unscheduled_after(SCHEDULING_TIMEOUT_S) for handle in self._handles):
            raise (EnvError if self._running else PlacementError)(
                f"Ray did not start {late} of the runners in {SCHEDULING_TIMEOUT_S} s. A node may "
                f"be lost, or others may hold parts of the GPUs. Free: {ray.available_resources()}."
            )


def location(runner: Runner) -> tuple[str, str]:
    """In a runner's process: its Ray node, and its CUDA_VISIBLE_DEVICES."""
    return ray.get_runtime_context().get_node_id(), runner.assignment.visible


def _is_done(pending: ray.ObjectRef) -> bool:
    return bool(ray.wait([pending], timeout=0)[0])


def _cause_of_death(error: Exception) -> str:
    text = str(error).lower()
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "Ray killed it, as its node ran out of memory."
    if "node has died" in text or "node was terminated" in text:
        return "Its node was lost."
    return "Its process died: it was killed, or native code in an env or a model crashed."
