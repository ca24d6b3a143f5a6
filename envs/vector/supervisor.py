"""Handles a pool's faults: a bad sample costs its episode, and any other error restarts the env."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from marl.envs.vector.pool import EnvPool, Fault
from marl.envs.vector.worker import SimulatorView
from marl.errors import INCURABLE, BadSample, EnvError, GaveUp
from marl.processes import events
from marl.processes.backoff import PROGRESS_STEPS, pause_after

QUARANTINES_PER_RESTART = 4
LONG_RESTART_S = 2.0


@dataclass
class _Restart:
    """A restart of `envs`, to be launched at the time `due`."""

    envs: list[int]
    due: float
    launch: Future[None] | None = None


class Supervisor:
    """Restarts a pool's failed envs. With no `max_restarts`, as in local mode, their errors are raised."""

    def __init__(self, envs: EnvPool, max_restarts: int | None) -> None:
        self._envs, self._max_restarts = envs, max_restarts
        self._restarts: list[_Restart] = []
        self._failures, self._quarantines = np.zeros((2, envs.num_envs), int)  # since any progress
        self.gave_bad_sample = np.zeros(envs.num_envs, bool)  # whether that was each env's latest fault
        envs.on_fault = self._handle

    @property
    def awaits_long_restart(self) -> bool:
        """Whether no env can step until a long restart has ended."""
        envs = self._envs
        for restart in self._restarts:
            worker = envs.worker_of(restart.envs[0])
            is_only_batch = envs.is_batched and len(envs.workers) == 1
            blocks = is_only_batch or (not worker.threaded and time.monotonic() >= restart.due)
            share = len(restart.envs) / envs.num_envs if is_only_batch else 1
            if blocks and share * worker.build_s > LONG_RESTART_S:
                return True
        return False

    def finish(self, envs: np.ndarray) -> None:
        """Makes idle these envs, whose episodes have ended, and clears their counts of failures."""
        self._envs.idle.update(envs.tolist())
        self._failures[envs] = self._quarantines[envs] = 0

    def resettable(self) -> np.ndarray:
        """Launches the restarts that are due, and returns the idle envs that can be reset now."""
        for restart in list(self._restarts):
            if restart.launch is None and time.monotonic() >= restart.due:
                restart.launch = self._envs.relaunch(restart.envs)
            if restart.launch is not None and restart.launch.done():
                self._restarts.remove(restart)
                if error := restart.launch.exception():
                    if not isinstance(error, Exception):
                        raise error
                    self._handle(Fault(restart.envs, error), launching=True)
        return self._envs.resettable(env for restart in self._restarts for env in restart.envs)

    def _handle(self, fault: Fault, launching: bool = False) -> list[int]:
        """Reports a fault, and plans any restart. Returns the envs whose episodes are lost."""
        envs, error = fault
        if self._max_restarts is None and not isinstance(error, BadSample):
            raise error
        if isinstance(error, INCURABLE) and not isinstance(error, BadSample):
            raise EnvError(self._error_text(fault, "cannot go on")) from error
        if not launching:
            progressed = [env for env in envs if self._envs.lengths[env] > PROGRESS_STEPS]
            self._failures[progressed] = self._quarantines[progressed] = 0
        self.gave_bad_sample[envs] = isinstance(error, BadSample)
        if isinstance(error, BadSample) and not launching:
            self._quarantines[envs] += 1
            if self._quarantines[envs].max() % QUARANTINES_PER_RESTART:
                self._report("quarantine", fault, "gave a bad sample, and begins a new episode")
                return envs
        self._failures[envs] += 1
        failures = int(self._failures[envs].max())
        if failures > (self._max_restarts or 0):
            often = f"failed {failures} times in a row with no progress" if failures > 1 else "failed"
            if self._max_restarts is None:
                raise error
            raise GaveUp(self._error_text(fault, f"{often} (max_restarts={self._max_restarts})")) from error
        envs = self._envs.restarted_with(envs)
        self.gave_bad_sample[[env for env in envs if env not in fault.envs]] = False
        self._report("env_restart", Fault(envs, error), "restarts")
        self._envs.idle.update(envs)
        self._restarts = [each for each in self._restarts if not set(each.envs) <= set(envs)]
        self._restarts.append(_Restart(envs, time.monotonic() + pause_after(failures)))
        return envs

    def _report(self, kind: str, fault: Fault, what: str) -> None:
        ends = [each.status() for each in self._simulators(fault) if kind != "quarantine" and each.ended()]
        message = " ".join([f"{self._subject(fault)} {what}.", events.cause_of(fault.error), *ends[:1]])
        env = fault.envs[0] if len(fault.envs) == 1 else None
        events.report(kind, message, fault.error, runner=self._envs.workers[0].context.runner_index, env=env)

    def _error_text(self, fault: Fault, what: str) -> str:
        lines = [f"{self._subject(fault)} {what}.", events.text_of(fault.error)]
        if not any("The simulator `" in line for line in lines):
            simulators = self._simulators(fault)
            lines += [each.describe() for each in ([s for s in simulators if s.ended()] or simulators)[:1]]
        return "\n".join(lines)

    def _subject(self, fault: Fault) -> str:
        here = self._envs.workers[0].context
        which = f"env {fault.envs[0]}" if len(fault.envs) == 1 else "env batch"
        prefix = "evaluation " if here.evaluation else ""
        return f"{prefix}{which} of runner {here.runner_index}".capitalize()

    def _simulators(self, fault: Fault) -> Sequence[SimulatorView]:
        return self._envs.worker_of(fault.envs[0]).simulators()
