"""Runs the calls to one env object, in its context and under a deadline."""

import os
import queue
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar, TypeVarTuple

import numpy as np

from marl.devices.context import Context, current
from marl.devices.cuda import as_current
from marl.envs.adapters.base import close_env
from marl.errors import Stopped
from marl.perception import callers
from marl.processes.child_tracker import ChildTracker
from marl.processes.locks import locked
from marl.processes.watchdog import Overdue, Stuck, Watchdog
from marl.simulators.process import simulators_of

START_UP = "start-up"
USUAL_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
CLOSE_TIMEOUT_S = 20.0
T = TypeVar("T")
Args = TypeVarTuple("Args")


@dataclass
class WorkerOptions:
    """What all the workers of a pool have in common."""

    create: Callable[[Context], object]
    threaded: bool = False
    watchdog: Watchdog = field(default_factory=Watchdog)
    children: ChildTracker = field(default_factory=ChildTracker)
    supervised: bool = False  # if not, an env's `sys.exit` ends the process, as its author meant
    also_owned: list[Context] = field(default_factory=list)  # by a lone worker: its own threads' context
    # With this, envs start one at a time on a machine. It does whatever else may launch an env's simulator.
    finish_start: Callable[[object, Context], None] | None = None
    independent: bool = False  # its calls to models wait for no other worker's
    after_waiting: Callable[[], None] = lambda: None  # called by the thread that `call` has kept waiting

    def new_worker(self, context: Context) -> "EnvWorker":
        """A worker with no env yet."""
        return EnvWorker(context, self)


class SimulatorView(Protocol):
    """What messages and reports need of a simulator, in whichever process it was started."""

    @property
    def pid(self) -> int:
        """Its process."""

    @property
    def port(self) -> int:
        """Where it listens."""

    def ended(self) -> bool:
        """Whether it has gone."""

    def status(self) -> str:
        """A sentence on how."""

    def describe(self) -> str:
        """That, and its last output."""


class EnvWorker:
    """Holds one env object and runs its calls, on a thread of its own if `threaded`."""

    def __init__(self, context: Context, worker_options: WorkerOptions) -> None:
        self.context, self._worker_options = context, worker_options
        self.threaded = worker_options.threaded
        self.env: Any = None
        self.abandoned = False  # its thread missed a deadline, and must touch nothing more
        self.name = f"{'evaluation env' if context.evaluation else 'env'} {context.env_index}"
        self._watchdog = worker_options.watchdog
        self._timer = self._watchdog.timer(
            self.name.capitalize(), self.abandon if worker_options.threaded else None
        )
        self._calls: queue.SimpleQueue[Any] | None = None
        self._unanswered: list[Future[Any]] = []
        self._given_up: list[Future[Any]] = []
        self._member = callers.Caller(context.env_index)
        self._job: Future[Any] | None = None  # the latest that its thread was lent to
        self._job_in_call, self._job_lock = False, threading.Lock()
        self.build_s = 0.0
        self._numpy_errors: Any = {}
        self._turn = ExitStack()  # to start
        if worker_options.threaded:
            self._calls = queue.SimpleQueue()
            # A daemon, so that one which is stuck cannot keep the process from ending.
            self._thread = threading.Thread(
                target=self._serve, args=[self._calls], name=self.name, daemon=True
            )
            self._thread.start()

    @property
    def user_env(self) -> object:
        """The env, as callbacks get it."""
        return self.env

    def task_ids(self) -> list[int]:
        """The kernel's ids of any thread and process that run its calls."""
        return [self._thread.native_id or 0] if self.threaded else []

    def successor(self) -> "EnvWorker":
        """A new worker with a copy of the context, since a context's identity tells whose a simulator is."""
        worker = self._worker_options.new_worker(replace(self.context))
        worker.build_s = self.build_s
        return worker

    def simulators(self) -> Sequence[SimulatorView]:
        """The simulators that its env has launched."""
        return simulators_of([self.context, *self._worker_options.also_owned])

    def build(self) -> None:
        """Creates the env, and notes in `build_s` how long that took."""
        worker_options = self._worker_options
        with self._watchdog.starting_up(), self._turn:
            if worker_options.finish_start:
                self._turn.enter_context(locked(f"{tempfile.gettempdir()}/marl-start-{os.getuid()}.lock"))
            start = time.monotonic()
            with worker_options.children.marking():
                self.env = self._create()
                if worker_options.finish_start:
                    worker_options.finish_start(self.env, self.context)
        self.build_s = time.monotonic() - start
        self._worker_options.children.adopt()

    def expect(self, activity: str) -> None:
        """Announces a call that runs beside other envs', so that their model calls may wait for its own."""
        self._member.begin(activity)

    def start(self, activity: str, function: Callable[[*Args], T], *arguments: *Args) -> Future[T]:
        """Begins a call. Without a thread it has ended when this returns."""
        future: Future[T] = Future()
        if self._calls is not None:
            if self._worker_options.independent:
                self._member.begin(self.name)  # an activity that no other caller shares
            self._unanswered = [*(each for each in self._unanswered if not each.done()), future]
            self._calls.put((future, activity, function, arguments))
            return future
        try:
            future.set_result(self._run(activity, function, arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def call(self, activity: str, function: Callable[[*Args], T], *arguments: *Args) -> T:
        """What `function` returns, run within the time limit of `activity`."""
        if self._calls is None:
            return self._run(activity, function, arguments)
        if threading.current_thread() is self._thread:
            value = self._call_within_job(activity, function, arguments)
        else:
            value = self.start(activity, function, *arguments).result()
        self._worker_options.after_waiting()
        return value

    def call_here(self, activity: str, function: Callable[[*Args], T], *arguments: *Args) -> T:
        """As `call`, on the caller's thread: for one that does not wait."""
        return self._run(activity, function, arguments)

    def lend(self, job: Callable[[], T]) -> Future[T]:
        """Runs a job on its thread, where calls need no handing over. If one hangs, the job fails with it."""
        assert self._calls is not None
        future: Future[T] = Future()
        self._job = future
        self._calls.put((future, None, job, ()))
        return future

    def close(self, failed: bool = False) -> None:
        """Closes the env. A `failed` one loses its simulators first, lest it wait for a frozen one."""
        if failed:
            self._end_simulators(gently=False)
        try:
            if self._calls is None:
                self._run("close", self._close_env, ())
            else:
                closing = self.start("close", self._close_env)
                self._calls.put(None)
                closing.result(1 if self.abandoned else CLOSE_TIMEOUT_S)  # the thread may be stuck in a step
        except Exception:
            if not failed:
                raise
        finally:
            if self._calls is None:
                self._watchdog.discard(self._timer)
            self._end_simulators(gently=True)  # those that the env forgot, or that it left half built

    def abandon(self, error: BaseException) -> None:
        """Fails the open calls, and kills the simulators that the uninterruptible thread likely waits for."""
        with self._job_lock:
            self.abandoned, self._abandoned_for = True, error
            stuck = [self._job] if self._job and self._job_in_call else []
            self._job_in_call, self._given_up = False, [*self._unanswered, *stuck]
        with self._turn:
            self._explain(error)
        self._member.end()
        for future in self._given_up:
            with suppress(InvalidStateError):
                future.set_exception(error)
        self._end_simulators(gently=False)

    def _explain(self, error: BaseException) -> None:
        """Adds to the error what can be found out about the hang."""

    def _call_within_job(self, activity: str, function: Callable[[*Args], T], arguments: tuple[*Args]) -> T:
        with self._job_lock:
            if self.abandoned:
                raise self._abandoned_for
            self._job_in_call = True
        self._member.begin(self.name)
        try:
            return self._run(activity, function, arguments)
        finally:
            self._member.end()
            with self._job_lock:
                if not self._job_in_call:  # the job has been failed, and another thread has its place
                    raise Stopped
                self._job_in_call = False

    def _create(self) -> object:
        return self._worker_options.create(self.context)

    def _close_env(self) -> None:
        env, self.env = self.env, None
        close_env(env)

    def _end_simulators(self, gently: bool) -> None:
        for simulator in simulators_of([self.context, *self._worker_options.also_owned]):
            if gently:
                simulator.close()
            else:
                simulator.kill()

    def _serve(self, calls: queue.SimpleQueue[Any]) -> None:
        callers.current.set(self._member)
        with self._worker_options.children.taking():
            for future, activity, function, arguments in iter(calls.get, None):
                try:
                    value = self._run(activity, function, arguments) if activity else function()
                    settle = partial(future.set_result, value)
                except BaseException as error:
                    settle = partial(future.set_exception, error)
                self._member.end()  # before the answer, which may bring the next call at once
                if future not in self._given_up:  # else `abandon` gives the answer
                    with suppress(InvalidStateError):
                        settle()
        self._watchdog.discard(self._timer)

    def _run(self, activity: str, function: Callable[[*Args], T], arguments: tuple[*Args]) -> T:
        here, timer, watchdog = self.context, self._timer, self._watchdog
        token = current.set(here)
        if activity == START_UP:
            timer.start(activity, watchdog.start_s, "start_timeout_s")
        elif activity == "close":
            timer.start(activity, min(watchdog.step_s, watchdog.start_s, CLOSE_TIMEOUT_S * 3))
        else:
            timer.start(activity, watchdog.step_s)
        try:
            try:
                # NumPy's error mode stays this env's own: the policy underflows freely.
                with as_current(here.device), np.errstate(**self._numpy_errors):
                    value = function(*arguments)
                    if activity == START_UP and (errors := np.geterr()) != USUAL_ERRORS:
                        self._numpy_errors = errors
                    return value
            except Stuck as stuck:
                raise Overdue(str(stuck)) from stuck
            except SystemExit as error:  # many simulator wrappers leave this way when they lose their binary
                # Ray's handler of SIGTERM leaves this way too.
                if not self._worker_options.supervised or error.code == signal.SIGTERM:
                    raise
                raise RuntimeError(f"the env called sys.exit({error.code!r})") from error
        except Exception as error:
            # A note, so that the exception keeps its type and its traceback.
            error.add_note(f"In {self.name} of runner {here.runner_index}, during {activity}.")
            raise
        finally:
            timer.stop()
            current.reset(token)
