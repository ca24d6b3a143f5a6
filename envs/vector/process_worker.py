"""`env_stepping: processes`: a worker whose env is in a process of its own."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace

from marl.devices.assignment import current_assignment
from marl.devices.context import Context
from marl.envs.hosting.foreign import build_foreign
from marl.envs.hosting.process import EnvProcess, SimulatorState, own_code
from marl.envs.hosting.proxies import proxy_of
from marl.envs.hosting.remote import Remote
from marl.envs.specs.options import EnvOptions
from marl.envs.vector.worker import EnvWorker, WorkerOptions

FAILED_CLOSE_S = 2.0


@dataclass
class ForeignEnv:
    """An env of another interpreter: its name there, and its `env_config` for each context."""

    python: str
    folders: Sequence[str]
    name: str
    config: Callable[[Context], Mapping[str, object]]


@dataclass
class ProcessOptions(WorkerOptions):
    """Those of workers with processes. `create` is pickled and sent there, unless the env is `foreign`."""

    env_options: EnvOptions = EnvOptions()  # noqa: RUF009 (it is frozen)
    foreign: ForeignEnv | None = None

    def new_worker(self, context: Context) -> EnvWorker:
        return ProcessWorker(context, self)


class ProcessWorker(EnvWorker):
    """Its thread only waits for the process, so a hang or a crash there costs nothing else."""

    _worker_options: ProcessOptions
    process: EnvProcess | None = None
    hosted: Remote | None = None  # the HostedEnv

    @property
    def user_env(self) -> object:
        return self.env.env if self.hosted is not None else self.env

    def simulators(self) -> Sequence[SimulatorState]:
        return self.process.simulators if self.process else []

    def task_ids(self) -> list[int]:
        return [*super().task_ids(), *([self.process.pid] if self.process else [])]

    def close(self, failed: bool = False) -> None:
        if failed and not self.abandoned and not self.simulators():
            # Its `close` may free what a kill would not, such as a port or a licence.
            wait([self.start("close", self._close_env)], FAILED_CLOSE_S)
        super().close(failed)

    def _explain(self, error: BaseException) -> None:
        if self.process and isinstance(error, Exception):
            error.__cause__ = self.process.stacks()

    def _create(self) -> object:
        options, here = self._worker_options, self.context
        if assignment := current_assignment():
            here = replace(here, device=assignment.name_in_children(here.device))
        if foreign := options.foreign:
            self.process = EnvProcess(foreign.python, own_code(foreign.folders))
            return build_foreign(self.process, foreign.python, foreign.name, foreign.config(here), here.seed)
        self.process = EnvProcess()
        hosted = self.process.call(
            "marl.envs.hosting.hosted:HostedEnv", options.create, here, options.env_options
        )
        self.hosted = hosted
        return proxy_of(hosted, self.process)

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
