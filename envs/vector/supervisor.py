"""Keeps a pool of envs going: a bad sample costs its episode, and a failure its env's process as well."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.vector.pool import EnvPool, Fault, Transition
from marl.envs.vector.resets import Resets
from marl.envs.vector.worker import SimulatorView
from marl.errors import INCURABLE, BadSample, EnvError, GaveUp, Stopped
from marl.processes import events
from marl.processes.backoff import PROGRESS_STEPS, pause_after

QUARANTINES_PER_RESTART = 4
LONG_RESTART_S = 2.0


class EpisodeStarts(NamedTuple):
    """The envs that were just reset, with their seeds and first observations."""

    envs: np.ndarray
    seeds: list[int]
    obs_batch: ObsBatch


@dataclass
class _Restart:
    """A restart of `envs`, to be launched at the time `due`."""

    envs: list[int]
    due: float
    launch: Future[None] | None = None


class Supervisor:
    """Resets and restarts a pool's envs. With no `max_restarts`, as in local mode, errors are raised."""

    def __init__(self, envs: EnvPool, max_restarts: int | None) -> None:
        self._envs, self._max_restarts = envs, max_restarts
        self._faults: list[Fault] = []
        self._restarts: list[_Restart] = []
        self.resets, self._steps = Resets(envs), 0
        count = envs.num_envs
        self._began = np.zeros(count, int)  # `_steps` at each episode's start
        self._failures, self._quarantines = np.zeros(count, int), np.zeros(count, int)  # since any progress
        self.gave_bad_sample = np.zeros(count, bool)  # whether that was its latest fault
        self.stopped = False  # by another thread: the next reset or step raises Stopped
        self._first = envs.workers[0].context.env_index  # among its runner's envs
        envs.on_fault = self._record
        self.drop_episodes()

    @property
    def idle(self) -> set[int]:
        """The envs with no episode under way."""
        return self._envs.idle

    @property
    def can_step(self) -> bool:
        """Whether enough envs are in an episode for the pool to step."""
        return len(self.idle) < self._envs.num_envs if self._envs.steps_apart else not self.idle

    @property
    def held_up(self) -> bool:
        """Whether no env can step until a long restart has ended."""
        envs = self._envs
        for restart in self._restarts:
            worker = envs.worker_of(restart.envs[0])
            blocks = not envs.steps_apart or (not worker.threaded and time.monotonic() >= restart.due)
            share = 1 if envs.steps_apart else len(restart.envs) / envs.num_envs
            if blocks and share * worker.build_s > LONG_RESTART_S:
                return True
        return False

    @property
    def is_restarting(self) -> bool:
        """Whether any restart is due or under way."""
        return bool(self._restarts)

    def fail(self, error: Exception) -> None:
        """Restarts every env, after a call that never returned."""
        self._handle(Fault(list(range(self._envs.num_envs)), error))

    def mend(self) -> None:
        """Carries out restarts until the pool is no longer `held_up`."""
        while self.held_up:
            self._ready()
            time.sleep(0.01)

    def drop_episodes(self) -> None:
        """Makes every env idle, once the resets under way have ended."""
        self._finish_resets(patient=True)
        self.idle.update(range(self._envs.num_envs))

    def finish(self, ended: np.ndarray) -> None:
        """Makes idle the envs whose episodes `ended`, and clears their counts of failures."""
        self.idle.update(ended.tolist())
        self._failures[ended] = self._quarantines[ended] = 0

    def _ready(self) -> np.ndarray:
        """Launches the restarts that are due, and returns the idle envs that can be reset now."""
        if self.stopped:
            raise Stopped
        for restart in list(self._restarts):
            if restart.launch is None and time.monotonic() >= restart.due:
                restart.launch = self._envs.relaunch(restart.envs)
            if restart.launch is not None and restart.launch.done():
                self._restarts.remove(restart)
                if error := restart.launch.exception():
                    if not isinstance(error, Exception):
                        raise error
                    self._handle(Fault(restart.envs, error), launching=True)
        down = {env for restart in self._restarts for env in restart.envs}
        down.update(self.resets.under_way)
        return np.array([] if down and not self._envs.steps_apart else sorted(self.idle - down), int)

    def reset(self, seeds_for: Callable[[np.ndarray], list[int]], patient: bool) -> EpisodeStarts | None:
        """Resets the envs that are ready. Those that fail stay idle, as do slow ones unless `patient`."""
        ready = self._ready()
        seeds = seeds_for(ready) if len(ready) else []
        if self._envs.together:
            self.resets.begin(ready, seeds)
            return self._finish_resets(patient)
        return self._activate(ready, seeds, self._envs.reset(ready, seeds)) if seeds else None

    def screen(self, step: Transition) -> Transition:
        """The step, with its faults handled. Envs that are now idle did not take it; their rows are blank."""
        if self.stopped:
            raise Stopped
        self._steps += 1
        self._screen(step.obs_batch, np.arange(self._envs.num_envs), step.reward)
        if self.idle:
            lost = list(self.idle)
            step.terminated[lost] = step.truncated[lost] = False
        return step

    def _finish_resets(self, patient: bool) -> EpisodeStarts | None:
        if not (ended := self.resets.take(patient, self.can_step)):
            return None
        obs_batch = ObsBatch.empty(self._envs.team, len(ended))
        for row, (env, reset) in enumerate(ended.items()):
            try:
                obs_batch.put(slice(row, row + 1), reset.obs_batch.result())
            except Exception as error:
                self._record(Fault([env], error))
        return self._activate(np.array(list(ended)), [each.seed for each in ended.values()], obs_batch)

    def _activate(self, indices: np.ndarray, seeds: list[int], obs_batch: ObsBatch) -> EpisodeStarts:
        self.idle.difference_update(indices.tolist())
        self._began[indices], self.gave_bad_sample[indices] = self._steps, False
        self._screen(obs_batch, indices, np.zeros(obs_batch.present.shape, np.float32))
        return EpisodeStarts(indices, seeds, obs_batch)

    def _record(self, fault: Fault) -> None:
        if self._max_restarts is None and not isinstance(fault.error, BadSample):
            raise fault.error
        self._faults.append(fault)

    def _screen(self, obs_batch: ObsBatch, indices: np.ndarray, reward: np.ndarray) -> None:
        self._faults += self._envs.non_finite(obs_batch, indices, reward)
        while self._faults:
            fault = self._faults.pop(0)
            if not self.idle.issuperset(fault.envs):  # else its episode is lost already
                self._handle(fault)
        if self.idle and len(rows := np.flatnonzero(np.isin(indices, list(self.idle)))):
            obs_batch.put(rows, ObsBatch.empty(self._envs.team, len(rows)))
            reward[rows] = 0

    def _handle(self, fault: Fault, launching: bool = False) -> None:
        envs, error = fault
        if isinstance(error, INCURABLE) and not isinstance(error, BadSample):
            raise EnvError(self._error_text(fault, "cannot go on")) from error
        if not launching:
            progressed = [env for env in envs if self._steps - self._began[env] > PROGRESS_STEPS]
            self._failures[progressed] = self._quarantines[progressed] = 0
        self.idle.update(envs)
        self.gave_bad_sample[envs] = isinstance(error, BadSample)
        if isinstance(error, BadSample) and not launching:
            self._quarantines[envs] += 1
            if self._quarantines[envs].max() % QUARANTINES_PER_RESTART:
                self._report("quarantine", fault, "gave a bad sample, and begins a new episode")
                return
        self._failures[envs] += 1
        failures = int(self._failures[envs].max())
        if failures > (self._max_restarts or 0):
            often = f"failed {failures} times in a row with no progress" if failures > 1 else "failed"
            if self._max_restarts is None:
                raise error
            raise GaveUp(self._error_text(fault, f"{often} (max_restarts={self._max_restarts})")) from error
        envs = self._envs.restarted_with(envs)
        self._report("env_restart", Fault(envs, error), "restarts")
        self.idle.update(envs)
        self._restarts = [each for each in self._restarts if not set(each.envs) <= set(envs)]
        self._restarts.append(_Restart(envs, time.monotonic() + pause_after(failures)))

    def _report(self, kind: str, fault: Fault, what: str) -> None:
        ends = [each.status() for each in self._simulators(fault) if kind != "quarantine" and each.ended()]
        message = " ".join([f"{self._subject(fault)} {what}.", events.cause_of(fault.error), *ends[:1]])
        env = self._first + fault.envs[0] if len(fault.envs) == 1 else None
        events.report(kind, message, fault.error, runner=self._envs.workers[0].context.runner_index, env=env)

    def _error_text(self, fault: Fault, what: str) -> str:
        lines = [f"{self._subject(fault)} {what}.", events.text_of(fault.error)]
        if not any("The simulator `" in line for line in lines):
            simulators = self._simulators(fault)
            lines += [each.describe() for each in ([s for s in simulators if s.ended()] or simulators)[:1]]
        return "\n".join(lines)

    def _subject(self, fault: Fault) -> str:
        here = self._envs.workers[0].context
        which = f"env {self._first + fault.envs[0]}" if len(fault.envs) == 1 else "env batch"
        prefix = "evaluation " if here.evaluation else ""
        return f"{prefix}{which} of runner {here.runner_index}".capitalize()

    def _simulators(self, fault: Fault) -> Sequence[SimulatorView]:
        return self._envs.worker_of(fault.envs[0]).simulators()
