"""A pool of games, in which each arena is an env."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from marl.envs.adapters.results import Outcome
from marl.envs.hosting.commands import Description
from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.options import EnvOptions
from marl.envs.vector.pool import Fault, Transition
from marl.envs.vector.single_pool import SingleEnvPool
from marl.envs.vector.worker import Call
from marl.errors import ConfigError


class ArenaPool(SingleEnvPool):
    """Workers that each hold a game. The game decides when an arena's episode starts and when it acts.

    So an env's reset or step may be answered by a later call to its game, and any call may bring both kinds.
    """

    is_batched = True

    def _take_description(self, description: Description, options: EnvOptions) -> None:
        super()._take_description(description, options)
        self._unanswered: set[int] = set()  # the envs whose reset or step has been sent
        self._to_restart: set[int] = set()  # the workers whose next reset restarts their whole game

    def send_resets(self, envs: np.ndarray, seeds: Sequence[int]) -> None:
        self.idle.difference_update(envs.tolist())  # or a late start would look like a failed one
        self._unanswered.update(envs.tolist())
        super().send_resets(envs, seeds)

    def send(self, envs: np.ndarray, actions: np.ndarray) -> None:
        self._unanswered.update(envs.tolist())
        super().send(envs, actions)

    def ready(self, paused: Collection[int] = ()) -> np.ndarray:
        envs = super().ready(paused)
        return envs[~np.isin(envs, list(self._unanswered))] if self._unanswered else envs

    def drop_episodes(self) -> None:
        super().drop_episodes()
        self._to_restart = set(range(len(self.workers)))

    def reset(self, envs: np.ndarray, seeds: Sequence[int]) -> ObsBatch:
        raise ConfigError(
            "RLlib's own algorithms reset an env when they choose, which a game engine's arenas do not "
            "allow. Train it with one of marl's algorithms, such as marl.algorithms.PPOConfig."
        )

    def render(self, env: int, insist: bool) -> np.ndarray | None:
        worker = self.worker_of(env)
        return worker.call("render", worker.execute, "render", env % self._worker_size)

    def _reset_calls(self, envs: np.ndarray, seeds: Sequence[int]) -> dict[int, Call]:
        calls = {}
        for index, own in self._split(envs).items():
            places, anew = (envs[own] % self._worker_size).tolist(), index in self._to_restart
            self._to_restart.discard(index)
            calls[index] = self._reset_call(envs[own].tolist(), places, seeds[own], self.reset_options, anew)
        return calls

    def _step_calls(self, envs: np.ndarray, actions: np.ndarray) -> dict[int, Call]:
        by_env, calls = super()._step_calls(envs, actions), {}
        for index, own in self._split(envs).items():
            parts = {env % self._worker_size: by_env[env] for env in envs[own].tolist()}
            scripts = [part.script for part in parts.values() if part.script]
            chosen = {place: part.arguments[0] for place, part in parts.items()}
            calls[index] = Call("step", (chosen,), partial(_run_all, scripts) if scripts else None)
        return calls

    def _receive(self, resets: list[int], steps: list[int]) -> tuple[Transition | None, Transition | None]:
        begun: dict[int, Outcome] = {}
        stepped: dict[int, Outcome] = {}
        for index in sorted([*resets, *steps]):
            first = index * self._worker_size
            try:
                own_starts, own_steps, dropped = self.workers[index].result(self._calls.pop(index))
            except Exception as error:
                self._faults.append(Fault(self._envs_of[index].tolist(), error))
                continue
            begun |= {first + place: outcome for place, outcome in own_starts.items()}
            stepped |= {first + place: outcome for place, outcome in own_steps.items()}
            self.idle.update(first + place for place in dropped)
        self._unanswered.difference_update(begun, stepped)
        return self._stacked(begun, "reset"), self._stacked(stepped, "step")

    def _stacked(self, outcomes: Mapping[int, Outcome], command: str) -> Transition | None:
        if not outcomes:
            return None
        envs = np.array(list(outcomes))
        step = Transition.blank(self.raw_team, envs, ObsBatch.empty(self.raw_team, len(envs)))
        for row, (env, outcome) in enumerate(outcomes.items()):
            try:
                if command == "reset":
                    self._record_observations(step.obs_batch, row, env, outcome)
                else:
                    self._record_step(step, row, env, outcome)
            except Exception as error:
                self.worker_of(env).note(error, command)
                self._faults.append(Fault([env], error))
        return step


def _run_all(scripts: Sequence[Callable[[], None]]) -> None:
    for script in scripts:
        script()
