"""`env_stepping: processes`: a worker whose env is in a process of its own."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from marl.devices.assignment import current_assignment
from marl.devices.context import Context
from marl.envs.engines.unity import Unity
from marl.envs.hosting.foreign import build_foreign
from marl.envs.hosting.process import EnvProcess, SimulatorState, own_code
from marl.envs.hosting.remote import Remote
from marl.envs.vector.worker import Call, EnvWorker, WorkerOptions
from marl.errors import ConfigError

FAILED_CLOSE_S = 2.0
QUICK_STEP_S = 0.05  # a step that takes longer hardly gains from being received without a thread


@dataclass
class ForeignEnv:
    """An env of another interpreter: its name there, and its `env_config` for each context."""

    python: str
    folders: Sequence[str]
    name: str
    config: Callable[[Context], Mapping[str, object]]


@dataclass
class ProcessOptions(WorkerOptions):
    """The options of process workers. `create` is pickled and sent there, unless the env is `foreign`."""

    foreign: ForeignEnv | None = None

    def new_worker(self, context: Context) -> EnvWorker:
        foreign = self.foreign
        if foreign and foreign.name == "godot":
            raise ConfigError(
                "env: godot needs no package, so it runs on marl's own Python. Remove env_python."
            )
        if foreign and foreign.name == "unity":  # only its link to the player runs there
            options = replace(self, create=lambda here: Unity(foreign.python, **foreign.config(here)))
            return EnvWorker(context, options)
        return ProcessWorker(context, self)


class ProcessWorker(EnvWorker):
    """A worker whose thread only waits for the env's process, so a hang or a crash costs nothing else.

    In lockstep, the pool's thread sends and reads quick steps itself, which saves two thread switches.
    """

    _worker_options: ProcessOptions
    process: EnvProcess | None = None
    hosted: Remote | None = None  # the HostedEnv. A foreign env has none, and its commands run here
    _unread: Call | None = None  # a step that was sent without the thread

    def simulators(self) -> Sequence[SimulatorState]:
        return self.process.simulators if self.process else []

    def task_ids(self) -> list[int]:
        return [*super().task_ids(), *([self.process.pid] if self.process else [])]

    def execute(self, command: str, *arguments: object) -> Any:
        if self.process is None or self.hosted is None:
            return super().execute(command, *arguments)
        return self.process.call(command, *arguments)

    def expect(self, call: Call) -> None:
        if self.process and self.process.calls_models:
            super().expect(call)

    def send(self, call: Call) -> None:
        process, is_plain_step = self.process, call.command == "step" and not call.script
        needs_thread = self._worker_options.asynchronous or self.hosted is None or self.abandoned
        if process is None or process.calls_models or needs_thread or not is_plain_step:
            super().send(call)
            return
        call.future = Future()
        try:
            self._run("step", process.send, ("step", *call.arguments))
            self._unread = call
        except Exception as error:
            call.future.set_exception(error)

    def poll(self, call: Call) -> None:
        if self.process and call is self._unread and call.future:
            has_replied = self.process.has_replied(call.sent_at + QUICK_STEP_S)
            self._unread = None
            if has_replied:
                self._answer(call.future, "step", self.process.result, (), BaseException)
            else:
                self._enqueue(call.future, "step", self.process.result, ())

    def close(self, failed: bool = False) -> None:
        if failed and not self.abandoned and not self.simulators():
            # Its `close` may free what a kill would not, such as a port or a licence.
            wait([self.start("close", self._close_env)], FAILED_CLOSE_S)
        super().close(failed)

    def _explain(self, error: BaseException) -> None:
        if self.process and isinstance(error, Exception):
            error.__cause__ = self.process.stacks()

    def _create(self) -> None:
        options, here = self._worker_options, self.context
        if assignment := current_assignment():
            here = replace(here, device=assignment.name_in_children(here.device))
        if foreign := options.foreign:
            self.process = EnvProcess(foreign.python, own_code(foreign.folders))
            self._use(
                build_foreign(self.process, foreign.python, foreign.name, foreign.config(here), here.seed)
            )
        else:
            self.process = EnvProcess()
            built = self.process.call("build", options.create, here, options.env_options)
            self.hosted, self.env, (self.is_batched, self.num_arenas) = built

    def _close_env(self) -> None:
        if self.hosted is None:
            super()._close_env()
        elif self.env is not None:
            self.env = None
            self.hosted.close()

    def _end_simulators(self, gently: bool) -> None:
        if self.process and gently:
            self.process.close()
        elif self.process:
            self.process.kill()
