"""A worker holds one env object and runs its calls, in its context and under a deadline."""

import os
import queue
import signal
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from marl.devices.context import TRAINING_SEEDS, Context, current
from marl.devices.cuda import as_current
from marl.envs.adapters.base import close_env
from marl.envs.hosting.commands import commands_of, kind_of
from marl.envs.hosting.process import SimulatorState
from marl.envs.specs.options import EnvOptions
from marl.errors import Stopped
from marl.perception import callers
from marl.processes.child_tracker import ChildTracker
from marl.processes.locks import locked
from marl.processes.watchdog import Overdue, Stuck, Watchdog
from marl.simulators.process import Simulator, simulators_of

START_UP = "start-up"
USUAL_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
CLOSE_TIMEOUT_S = 20.0
SimulatorView = Simulator | SimulatorState  # a simulator of this process, or of an env's own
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
    asynchronous: bool = False  # each env goes at its own pace, so its model calls wait for no other env's
    env_options: EnvOptions = field(default_factory=EnvOptions)

    def new_worker(self, context: Context) -> "EnvWorker":
        """A worker with no env yet."""
        return EnvWorker(context, self)


@dataclass(slots=True)
class Call:
    """A reset or a step that a pool has sent to a worker, and not yet received."""

    command: str
    arguments: tuple[Any, ...]
    script: Callable[[], None] | None = None  # runs first, on the env's thread, and may change the arguments
    future: Future[Any] | None = None  # None where workers take turns: the call runs when it is received
    sent_at: float = 0.0
    is_dropped: bool = False  # its episode was given up, so only an error in it matters


class EnvWorker:
    """Holds one env object and runs its calls: on the caller's thread, or if `threaded` on its own."""

    def __init__(self, context: Context, worker_options: WorkerOptions) -> None:
        self.context, self._worker_options = context, worker_options
        self.contexts = [context]  # the simulators that were launched in any of these are its env's
        self.threaded = worker_options.threaded
        self.env: Any = None  # as callbacks get it
        self.is_batched, self.num_arenas = False, 0  # the latter is a game's
        self.name = f"{'evaluation env' if context.evaluation else 'env'} {context.env_index}"
        self.build_s = 0.0
        # By activity: the seconds that the latest calls took on its thread.
        self.durations: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=9))
        self.abandoned: BaseException | None = None  # why its thread was given up, if it was
        self._watchdog = worker_options.watchdog
        self._timer = self._watchdog.timer(self.name.capitalize(), self.abandon if self.threaded else None)
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._unanswered: list[Future[Any]] = []
        self._given_up: list[Future[Any]] = []
        self._caller = callers.Caller(context.env_index)
        self._device = as_current(context.device)
        self._numpy_errors: Any = {}
        self._start_lock = ExitStack()
        if self.threaded:
            # A daemon, so that one which is stuck cannot keep the process from ending.
            self._thread = threading.Thread(target=self._serve, name=self.name, daemon=True)
            self._thread.start()

    def task_ids(self) -> list[int]:
        """The kernel's ids of any thread and process that run its calls."""
        return [self._thread.native_id or 0] if self.threaded else []

    def successor(self) -> "EnvWorker":
        """A new worker for the same env. Its context is a copy, since simulators are told apart by that."""
        seed = self.context.seed
        if self.num_arenas:  # only its launch seeds a game, which would else repeat its episodes
            seed = int(np.random.default_rng(seed).integers(TRAINING_SEEDS))
        worker = self._worker_options.new_worker(replace(self.context, seed=seed))
        worker.contexts += self.contexts[1:]
        worker.build_s = self.build_s
        return worker

    def simulators(self) -> Sequence[SimulatorView]:
        """The simulators that its env has launched."""
        return simulators_of(self.contexts)

    def build(self) -> None:
        """Creates the env, and notes in `build_s` how long that took."""
        children = self._worker_options.children
        one_at_a_time = self._worker_options.env_options.one_at_a_time
        with self._watchdog.starting_up(), self._start_lock:
            if one_at_a_time:
                self._start_lock.enter_context(
                    locked(f"{tempfile.gettempdir()}/marl-start-{os.getuid()}.lock")
                )
            start = time.monotonic()
            with children.marking():
                self._create()
                if one_at_a_time:
                    self.execute("warm_up", self.context.seed)
        self.build_s = time.monotonic() - start
        children.adopt()

    def execute(self, command: str, *arguments: object) -> Any:
        """Runs one of the env's commands. Pass this to `call` or `start`, which set the deadline."""
        return getattr(self._commands, command)(*arguments)

    def start(self, activity: str, function: Callable[[*Args], T], *arguments: *Args) -> Future[T]:
        """Begins a call, within the time limit of `activity`. With no thread, it ends before this returns."""
        future: Future[T] = Future()
        if self.abandoned and activity != "close":
            future.set_exception(self.abandoned)
        elif self.threaded:
            self._enqueue(future, activity, function, arguments)
        else:
            self._answer(future, activity, function, arguments, Exception)
        return future

    def call(self, activity: str, function: Callable[[*Args], T], *arguments: *Args) -> T:
        """What `function` returns, run within the time limit of `activity`."""
        if self.threaded:
            return self.start(activity, function, *arguments).result()
        return self._run(activity, function, arguments)

    def expect(self, call: Call) -> None:
        """Announces a call that is about to be sent, so that other envs' model calls may wait for its own."""
        self._caller.begin(self.name if self._worker_options.asynchronous else call.command)

    def send(self, call: Call) -> None:
        """Begins a pool's call, which then runs beside those of other workers."""
        call.future = self.start(call.command, self._execute_call, call)

    def poll(self, call: Call) -> None:
        """Moves a sent call on, before the pool waits for its future. A thread needs no such help."""

    def result(self, call: Call) -> Any:
        """What a pool's call returns. One that was never sent runs now."""
        return call.future.result() if call.future else self.call(call.command, self._execute_call, call)

    def note(self, error: Exception, activity: str) -> None:
        """Says in a note where an error happened, so that it keeps its type and its traceback."""
        note = f"In {self.name} of runner {self.context.runner_index}, during {activity}."
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)

    def close(self, failed: bool = False) -> None:
        """Closes the env. A `failed` one loses its simulators first, so as not to wait for a frozen one."""
        if failed:
            self._end_simulators(gently=False)
        try:
            closing = self.start("close", self._close_env)
            self._jobs.put(None)
            closing.result(1 if self.abandoned else CLOSE_TIMEOUT_S)  # the thread may be stuck in a step
        except Exception:
            if not failed:
                raise
        finally:
            if not self.threaded:
                self._watchdog.discard(self._timer)
            self._end_simulators(gently=True)  # those that the env forgot, or that it left half built

    def stop_by(self, deadline: float) -> None:
        """Waits for its open calls until this monotonic time, and then abandons them."""
        if wait(self._unanswered, max(deadline - time.monotonic(), 0)).not_done:
            self.abandon(Stopped())

    def abandon(self, error: BaseException) -> None:
        """Fails the open calls, and kills the simulators that the uninterruptible thread likely waits for."""
        self.abandoned, self._given_up = error, list(self._unanswered)
        with self._start_lock:  # which lets other envs start
            self._explain(error)
        self._caller.end()
        for future in self._given_up:
            with suppress(InvalidStateError):
                future.set_exception(error)
        self._end_simulators(gently=False)

    def _explain(self, error: BaseException) -> None:
        """Adds to the error what can be found out about a hang."""

    def _create(self) -> None:
        self._use(self._worker_options.create(self.context))

    def _use(self, env: object) -> None:
        self.env, (self.is_batched, self.num_arenas) = env, kind_of(env)
        self._commands = commands_of(env, self._worker_options.env_options, self.context.num_envs)

    def _execute_call(self, call: Call) -> object:
        if call.script:
            call.script()
        return self.execute(call.command, *call.arguments)

    def _close_env(self) -> None:
        env, self.env = self.env, None
        vars(self).pop("_commands", None)  # they hold the env, whose memory is to be freed
        close_env(env)

    def _end_simulators(self, gently: bool) -> None:
        for simulator in simulators_of(self.contexts):
            if gently:
                simulator.close()
            else:
                simulator.kill()

    def _enqueue(self, future: Future[T], activity: str, function: Callable[..., T], arguments: Any) -> None:
        self._unanswered = [*(each for each in self._unanswered if not each.done()), future]
        self._jobs.put((future, activity, function, arguments))

    def _serve(self) -> None:
        callers.current.set(self._caller)
        with self._worker_options.children.taking():
            for future, activity, function, arguments in iter(self._jobs.get, None):
                self._answer(future, activity, function, arguments, BaseException)
        self._watchdog.discard(self._timer)

    def _answer(
        self,
        future: Future[T],
        activity: str,
        function: Callable[..., T],
        arguments: Any,
        caught: type[BaseException],
    ) -> None:
        """Runs a call on this thread, and puts its result or any `caught` error into the future."""
        start = time.monotonic()
        try:
            settle = partial(future.set_result, self._run(activity, function, arguments))
        except caught as error:
            settle = partial(future.set_exception, error)
        self.durations[activity].append(time.monotonic() - start)
        self._caller.end()  # before the answer, which may bring the next call at once
        if future not in self._given_up:  # else `abandon` gives the answer
            with suppress(InvalidStateError):
                settle()

    def _run(self, activity: str, function: Callable[..., T], arguments: Any) -> T:
        timer, watchdog = self._timer, self._watchdog
        token = current.set(self.context)
        if activity == START_UP:
            timer.start(activity, watchdog.start_s, "start_timeout_s")
        elif activity == "close":
            timer.start(activity, min(watchdog.step_s, watchdog.start_s, CLOSE_TIMEOUT_S * 3))
        else:
            timer.start(activity, watchdog.step_s)
        try:
            try:
                # NumPy's error mode stays this env's own: the policy underflows freely.
                with self._device, np.errstate(**self._numpy_errors):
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
            self.note(error, activity)
            raise
        finally:
            timer.stop()
            current.reset(token)
