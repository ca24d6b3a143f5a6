"""A pool of single envs, whose dicts it stacks into arrays."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from marl.envs.adapters.metrics import MetricReader
from marl.envs.adapters.results import OneReward, Outcome, number
from marl.envs.hosting.commands import Description
from marl.envs.specs import targets
from marl.envs.specs.encoding import Encoder, ObsBatch, Slots, writer_of
from marl.envs.specs.groups import is_nameless
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.spaces import EnvValue, sample_of
from marl.envs.vector.pool import EnvPool, Fault, Transition
from marl.envs.vector.worker import Call
from marl.errors import BadSample


class SingleEnvPool(EnvPool):
    """Envs that each have a worker, so that an env's index is its worker's."""

    is_batched = False

    def _take_description(self, description: Description, options: EnvOptions) -> None:
        super()._take_description(description, options)
        self._encoder, self._metrics = Encoder(self.raw_team), MetricReader()
        self._state_source, self._write_state = description.state_source, writer_of(self.raw_team.state)
        self._latest = [Outcome({}, {})] * self.num_envs
        self._slots = [Slots(self.team, description.agent_ids)] * self.num_envs
        # Such ids are objects, which each env makes for itself.
        self._has_own_ids = any(map(is_nameless, description.agent_ids))

    def observed(self, env: int) -> dict[int, EnvValue]:
        return {self._slots[env][agent]: seen for agent, seen in self._latest[env].observations.items()}

    def render(self, env: int, insist: bool) -> np.ndarray | None:
        return self.workers[env].call("render", self.workers[env].execute, "render", insist)

    def _reset_calls(self, envs: np.ndarray, seeds: Sequence[int]) -> dict[int, Call]:
        options = self.reset_options, self._state_source == "method", self._has_own_ids
        return {
            env: self._reset_call([env], seed, *options)
            for env, seed in zip(envs.tolist(), seeds, strict=True)
        }

    def _step_calls(self, envs: np.ndarray, actions: np.ndarray) -> dict[int, Call]:
        calls = {}
        for env, row in zip(envs.tolist(), self._encoder.decode(actions), strict=True):
            slots = self._slots[env]
            chosen = {agent: row[slots[agent]] for agent in self._latest[env].observations}
            calls[env] = Call(
                "step", (chosen,), partial(self._run_scripts, env, chosen) if self.scripts else None
            )
        return calls

    def _run_scripts(self, env: int, chosen: dict[Hashable, object]) -> None:
        before = self._latest[env]
        for script in self.scripts:
            chosen.update(script.act(env, self._slots[env], before.observations, before.infos))

    def _read(self, indices: list[int], is_reset: bool) -> Transition:
        step = Transition.blank(self.raw_team, np.array(indices), ObsBatch.empty(self.raw_team, len(indices)))
        record = self._record_reset if is_reset else self._record_step
        for row, env in enumerate(indices):
            worker, call = self.workers[env], self._calls.pop(env)
            try:
                record(step, row, env, worker.result(call))
            except Exception as error:
                worker.note(error, call.command)
                self._faults.append(Fault([env], error))
        return step

    def _record_reset(
        self, step: Transition, row: int, env: int, result: tuple[Outcome, list[Hashable] | None]
    ) -> None:
        outcome, agent_ids = result
        if agent_ids is not None:
            self._slots[env] = Slots(self.team, agent_ids)
        self._record_observations(step.obs_batch, row, env, outcome)

    def _record_step(self, step: Transition, row: int, env: int, outcome: Outcome) -> None:
        before, slots = self._latest[env], self._slots[env]
        if outcome.terminated or outcome.truncated:
            step.terminated[row], step.truncated[row] = outcome.terminated, outcome.truncated
            if outcome.truncated and not outcome.observations:  # the nearest there is to bootstrap from
                outcome = outcome._replace(observations=before.observations)
        try:
            self._record_observations(step.obs_batch, row, env, outcome)
        except BadSample:
            if not (outcome.truncated or outcome.cut):
                raise
            # Nobody acts on last observations. Those before stand in for them, so that the reward counts.
            step.obs_batch.put(np.array([row]), ObsBatch.empty(self.raw_team, 1))
            cut = {agent: before.observations[agent] for agent in outcome.cut if agent in before.observations}
            seen = before.observations if outcome.truncated else outcome.observations
            self._record_observations(step.obs_batch, row, env, outcome._replace(observations=seen, cut=cut))
        if type(outcome.rewards) is OneReward:
            step.one_reward[row] = True
        reward = step.reward
        for agent, value in outcome.rewards.items():
            if agent in slots:  # dicts may hold keys that are not agents
                reward[row, slots[agent]] = value if type(value) is float else number(agent, value)
        if self._target_columns:
            for agent in outcome.rewards:
                if agent in slots and "targets" in (info := outcome.infos.get(agent) or {}):
                    targets.write(step.targets[row, slots[agent]], self._target_columns, info["targets"])
        if any(outcome.infos.values()):
            for name, value in self._metrics.read(outcome.infos).items():
                step.metrics.setdefault(name, np.full(len(step.envs), np.nan))[row] = value
                if type(value) is bool:
                    step.flags.add(name)

    def _record_observations(self, obs_batch: ObsBatch, row: int, env: int, outcome: Outcome) -> None:
        self._latest[env], slots = outcome, self._slots[env]
        if outcome.cut:
            self._encoder.write(obs_batch, row, slots, outcome.cut, outcome.infos, over=True)
            obs_batch.cut[row], obs_batch.present[row] = obs_batch.present[row], False
        over = outcome.terminated or outcome.truncated
        self._encoder.write(obs_batch, row, slots, outcome.observations, outcome.infos, over)
        if self._state_source and outcome.observations and not outcome.terminated:
            is_observed = self._state_source == "observation"
            state = next(iter(outcome.observations.values()))["state"] if is_observed else outcome.state
            try:
                self._write_state(state, obs_batch.state[row], obs_batch.state_pixels[row])
            except (ValueError, KeyError, IndexError, TypeError) as error:
                message = f"The global state does not fit its space: {error}."
                raise BadSample(message, sample_of(state, "state")) from error
