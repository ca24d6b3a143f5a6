"""Single envs, stacked into arrays."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar, TypeVarTuple

import numpy as np
from gymnasium import spaces

from marl.envs.adapters.base import Adapter
from marl.envs.adapters.detection import adapt
from marl.envs.adapters.metrics import MetricReader
from marl.envs.adapters.results import OneReward, Outcome, number
from marl.envs.curriculum import check_options
from marl.envs.hosting.proxies import AdapterProxy
from marl.envs.specs import targets
from marl.envs.specs.actions import Actions
from marl.envs.specs.encoding import Encoder, ObsBatch, Slots, writer_of
from marl.envs.specs.groups import Agent, agent_names, form_team, is_nameless
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.spaces import EnvValue, find_mask, layout_of, sample_of
from marl.envs.vector.pool import EnvPool, Fault, Transition
from marl.envs.vector.state import find_state, observes_global_state
from marl.envs.vector.worker import EnvWorker
from marl.errors import BadSample

QUICK_STEP_S = 0.05  # a step that takes longer hardly gains from being received without a thread
T = TypeVar("T")
Args = TypeVarTuple("Args")
Calls = dict[int, tuple[*Args]]  # arguments, by env


class SingleEnvPool(EnvPool):
    """Envs that each have a worker. With `together`, they step at the same time on their threads."""

    steps_apart = True

    def __init__(self, workers: list[EnvWorker], count: int, options: EnvOptions, together: bool) -> None:
        """Only the first worker need be built; `take` adds each of the others."""
        super().__init__(workers, count)
        self.together, self._options, self._metrics = together, options, MetricReader()
        self._adapters = {0: adapt(workers[0].env, options)}
        self._latest = [Outcome({}, {})] * count
        if self._is_first:
            tried = self._adapters[0].try_options
            check_options(options.stages, lambda stage, seed: workers[0].call("reset", tried, stage, seed))
        workers[0].call("the first reset", self._read_team, self._adapters[0], workers[0].context.seed)

    def take(self, index: int) -> None:
        self._adapters[index] = adapt(self.workers[index].env, self._options)

    def _read_team(self, adapter: Adapter, seed: int) -> None:
        """Resets once, since agents and a state are often known only then."""
        options, first = self._options, adapter.reset(seed)
        ids = adapter.agents(first)
        pairs = [adapter.spaces_of(id) for id in ids]
        self.observation_spaces = [observed for observed, _ in pairs]
        is_global = observes_global_state(adapter, self.observation_spaces, first, options)
        layout = partial(layout_of, rows=options.max_observed_rows, hides_state=is_global)
        agents = [
            Agent(name, layout(observed), Actions.of(acted), _mask_source(adapter, first, id, observed))
            for id, name, (observed, acted) in zip(ids, agent_names(ids), pairs, strict=True)
        ]
        agents = [agent if agent.actions.choices else replace(agent, masks="") for agent in agents]
        self._read_state, state_space = find_state(adapter, self.observation_spaces, is_global)
        state_layout = layout(state_space)
        self._write_state = writer_of(state_layout)
        groups, declared = options.groups or adapter.groups, targets.declared_by(adapter.core)
        team = form_team(agents, groups, state_layout, declared, options.self_play)
        self._set_team(team, state_space, options)
        self._encoder = Encoder(self.raw_team)
        self._slots = [Slots(self.team, ids)] * self.num_envs
        self._own_ids = any(map(is_nameless, ids))  # objects, which each env makes for itself

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> ObsBatch:
        obs_batch = ObsBatch.empty(self.raw_team, len(indices))
        calls = {env: (obs_batch, row, env, seeds[row]) for row, env in enumerate(indices.tolist())}
        self._each("reset", self._reset_one, calls)
        return self._preprocessor.begin(obs_batch, indices)

    def begin_resets(self, indices: np.ndarray, seeds: Sequence[int]) -> list[Future[ObsBatch]]:
        calls = {env: (env, seed) for env, seed in zip(indices.tolist(), seeds, strict=True)}
        return self._begin("reset", self._reset_alone, calls)

    def step(self, actions: np.ndarray) -> Transition:
        step, rows = Transition.blank(self.raw_team, self.num_envs), self._encoder.decode(actions)
        calls = {env: (step, env, row) for env, row in enumerate(rows) if env not in self.idle}
        if self.together and not self.scripts and (proxies := self._quick_proxies(calls)):
            self._step_processes(step, proxies, rows)
        else:
            self._each("step", self._step_one, calls)
        return step._replace(obs_batch=self._preprocessor.advance(step.obs_batch))

    def observed(self, env: int) -> dict[int, EnvValue]:
        return {self._slots[env][agent]: seen for agent, seen in self._latest[env].observations.items()}

    def render(self, env: int, insist: bool) -> np.ndarray | None:
        return self.workers[env].call("render", self._adapters[env].render, insist)

    def _begin(self, activity: str, function: Callable[[*Args], T], calls: Calls[*Args]) -> list[Future[T]]:
        for env in calls:  # all before any, or the first to reach a model would think itself alone
            self.workers[env].expect(activity)
        return [self.workers[env].start(activity, function, *arguments) for env, arguments in calls.items()]

    def _each(self, activity: str, function: Callable[[*Args], None], calls: Calls[*Args]) -> None:
        begun = self._begin(activity, function, calls) if self.together else []
        for place, (env, arguments) in enumerate(calls.items()):
            try:
                if begun:
                    begun[place].result()
                else:
                    self.workers[env].call(activity, function, *arguments)
            except Exception as error:
                self.on_fault(Fault([env], error))

    def _quick_proxies(self, envs: Iterable[int]) -> dict[int, AdapterProxy]:
        """The envs' adapters, if all are in processes that need no thread here to serve their models."""
        proxies = {env: each for env in envs if isinstance(each := self._adapters[env], AdapterProxy)}
        return {} if any(each.process.calls_models for each in proxies.values()) else proxies

    def _step_processes(
        self, step: Transition, proxies: dict[int, AdapterProxy], rows: Sequence[Sequence[object]]
    ) -> None:
        """Sends and receives on this thread, which spares two handovers. Late replies go to the workers."""
        begun, late = [], []
        for env, proxy in proxies.items():
            try:
                self.workers[env].call_here("step", proxy.begin_step, self._chosen(env, rows[env]))
                begun.append(env)
            except Exception as error:
                self.on_fault(Fault([env], error))
        deadline = time.monotonic() + QUICK_STEP_S

        def finish(env: int) -> None:
            worker, outcome = self.workers[env], proxies[env].finish_step()
            if not worker.abandoned:
                self._record_step(step, env, outcome)

        for env in begun:
            try:
                if proxies[env].process.has_replied(deadline):
                    self.workers[env].call_here("step", finish, env)
                else:
                    late.append(env)
            except Exception as error:
                self.on_fault(Fault([env], error))
        calls: Calls[int] = {env: (env,) for env in late}
        self._each("step", finish, calls)

    def _reset_alone(self, env: int, seed: int) -> ObsBatch:
        obs_batch = ObsBatch.empty(self.raw_team, 1)
        self._reset_one(obs_batch, 0, env, seed)
        return self._preprocessor.begin(obs_batch, np.array([env]))

    def _reset_one(self, obs_batch: ObsBatch, row: int, env: int, seed: int) -> None:
        worker = self.workers[env]
        self._adapters[env].reset_options = self.reset_options
        outcome = self._adapters[env].reset(seed)
        if not worker.abandoned:
            if self._own_ids:
                self._slots[env] = Slots(self.team, self._adapters[env].agents(outcome))
            self._record(obs_batch, row, env, outcome)
            for script in self.scripts:
                script.reset(env)

    def _chosen(self, env: int, actions: Sequence[object]) -> dict[Hashable, object]:
        before, slots = self._latest[env], self._slots[env]
        chosen = {agent: actions[slots[agent]] for agent in before.observations}
        for script in self.scripts:
            chosen.update(script.act(env, slots, before.observations, before.infos))
        return chosen

    def _step_one(self, step: Transition, env: int, actions: Sequence[object]) -> None:
        worker, outcome = self.workers[env], self._adapters[env].step(self._chosen(env, actions))
        if not worker.abandoned:
            self._record_step(step, env, outcome)

    def _record_step(self, step: Transition, env: int, outcome: Outcome) -> None:
        before, slots = self._latest[env], self._slots[env]
        if outcome.terminated or outcome.truncated:
            step.terminated[env], step.truncated[env] = outcome.terminated, outcome.truncated
            if outcome.truncated and not outcome.observations:  # the nearest there is to bootstrap from
                outcome = outcome._replace(observations=before.observations)
        try:
            self._record(step.obs_batch, env, env, outcome)
        except BadSample:
            if not (outcome.truncated or outcome.cut):
                raise
            self._record_without_last(step.obs_batch, env, outcome, before)
        if type(outcome.rewards) is OneReward:
            step.one_reward[env] = True
        reward = step.reward
        for agent, value in outcome.rewards.items():
            if agent in slots:  # dicts may hold keys that are not agents
                reward[env, slots[agent]] = value if type(value) is float else number(agent, value)
        if self._target_columns:
            for agent in outcome.rewards:
                if agent in slots and "targets" in (info := outcome.infos.get(agent) or {}):
                    targets.write(step.targets[env, slots[agent]], self._target_columns, info["targets"])
        if any(outcome.infos.values()):
            for name, value in self._metrics.read(outcome.infos).items():
                step.metrics.setdefault(name, np.full(self.num_envs, np.nan))[env] = value
                if type(value) is bool:
                    step.flags.add(name)

    def _record_without_last(self, obs_batch: ObsBatch, env: int, outcome: Outcome, before: Outcome) -> None:
        """Records a step with the observations `before` in place of last ones, so that its reward counts."""
        obs_batch.put(np.array([env]), ObsBatch.empty(self.raw_team, 1))
        cut = {agent: before.observations[agent] for agent in outcome.cut if agent in before.observations}
        observations = before.observations if outcome.truncated else outcome.observations
        self._record(obs_batch, env, env, outcome._replace(observations=observations, cut=cut))

    def _record(self, obs_batch: ObsBatch, row: int, env: int, outcome: Outcome) -> None:
        self._latest[env], slots = outcome, self._slots[env]
        if outcome.cut:
            self._encoder.write(obs_batch, row, slots, outcome.cut, outcome.infos, over=True)
            obs_batch.cut[row], obs_batch.present[row] = obs_batch.present[row], False
        over = outcome.terminated or outcome.truncated
        self._encoder.write(obs_batch, row, slots, outcome.observations, outcome.infos, over)
        # Nothing is learned from the state after a termination, and some envs have none then.
        if self._read_state is not None and outcome.observations and not outcome.terminated:
            state = self._read_state(self._adapters[env], outcome)
            try:
                self._write_state(state, obs_batch.state[row], obs_batch.state_pixels[row])
            except (ValueError, KeyError, IndexError, TypeError) as error:
                message = f"The global state does not fit its space: {error}."
                raise BadSample(message, sample_of(state, "state")) from error


def _mask_source(adapter: Adapter, first: Outcome, agent: Hashable, observed: spaces.Space) -> str:
    """Where an agent's masks are, as far as a first reset shows."""
    if isinstance(observed, spaces.Dict) and find_mask(observed.spaces, None) is not None:
        return "observation"
    if find_mask(first.observations.get(agent), first.infos.get(agent)) is None:
        return ""
    return "method" if adapter.mask_method else "info"
