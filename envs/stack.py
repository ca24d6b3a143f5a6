"""Single envs, stacked into arrays."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.envs.adapters import Adapter, Outcome, adapt
from marl.envs.batch import EnvBatch, Fault, Groups, Transition
from marl.envs.encoding import Encoder, Sight, Slots
from marl.envs.groups import Agent, agent_names, form_team, is_nameless
from marl.envs.host import Host
from marl.envs.spaces import Actions, carries_state, layout_of, sample_of, space_like, writer_of
from marl.errors import BadSample

StateReader = Callable[[Adapter, Outcome], Any]


class StackedBatch(EnvBatch):
    """With `together`, envs that have threads of their own step at the same time."""

    steps_apart = True

    def __init__(self, hosts: list[Host], count: int, groups: Groups, together: bool) -> None:
        """Only the first host need be built; `take` adds each of the others."""
        super().__init__(hosts, count)
        self._together, self._adapters = together, {0: adapt(hosts[0].env)}
        self._latest = [Outcome({}, {})] * count
        hosts[0].call("the first reset", self._survey, self._adapters[0], hosts[0].context.seed, groups)

    def take(self, index: int) -> None:
        self._adapters[index] = adapt(self.hosts[index].env)

    def _survey(self, adapter: Adapter, seed: int, groups: Groups) -> None:
        """Resets once, since agents and a state are often known only then."""
        first = adapter.reset(seed)
        ids = adapter.agents(first)
        pairs = [adapter.spaces_of(id) for id in ids]
        agents = [
            Agent(name, layout_of(observed), Actions.of(acted))
            for name, (observed, acted) in zip(agent_names(ids), pairs, strict=True)
        ]
        self.observation_spaces = [observed for observed, _ in pairs]
        self._read_state, state_space = _find_state(adapter, first, self.observation_spaces)
        state_layout = layout_of(state_space)
        self._write_state = writer_of(state_layout)
        self.team = form_team(agents, groups or adapter.groups, state_layout)
        self._encoder = Encoder(self.team)
        self._slots = [Slots(self.team, ids)] * self.num_envs
        self._own_ids = any(map(is_nameless, ids))  # objects, which each env makes for itself

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Sight:
        sight = Sight.empty(self.team, len(indices))

        def reset_one(env: int, row: int) -> None:
            host = self.hosts[env]
            outcome = self._adapters[env].reset(seeds[row])
            if host.abandoned:
                return
            if self._own_ids:
                self._slots[env] = Slots(self.team, self._adapters[env].agents(outcome))
            self._record(sight, row, env, outcome)
            for script in self.scripts:
                script.reset(env)

        self._each("reset", reset_one, list(zip(indices.tolist(), range(len(indices)), strict=True)))
        return sight

    def step(self, actions: np.ndarray) -> Transition:
        count, rows = self.num_envs, actions.tolist()
        sight, reward, terminated, truncated, _ = Transition.blank(self.team, count)
        metrics: dict[str, np.ndarray] = {}

        def step_one(env: int, row: int) -> None:
            before, slots, host = self._latest[env], self._slots[env], self.hosts[env]
            chosen = self._encoder.actions(slots, before.observations, rows[env])
            for script in self.scripts:
                chosen.update(script.act(env, slots, before.observations, before.infos))
            outcome = self._adapters[env].step(chosen)
            if host.abandoned:
                return
            if outcome.truncated and not outcome.observations:  # the nearest there is to bootstrap from
                outcome = outcome._replace(observations=before.observations)
            self._record(sight, env, env, outcome)
            for agent, value in outcome.rewards.items():
                if agent in slots:  # dicts may hold keys that are not agents
                    reward[env, slots[agent]] = value if type(value) is float else _number(agent, value)
            if outcome.terminated or outcome.truncated:
                terminated[env], truncated[env] = outcome.terminated, outcome.truncated
            for info in outcome.infos.values():
                if info and isinstance(info, dict) and isinstance(info.get("metrics"), dict):
                    for name, value in info["metrics"].items():
                        value = value.item() if getattr(value, "ndim", None) == 0 else value
                        if isinstance(value, Real):
                            metrics.setdefault(str(name), np.full(count, np.nan))[env] = value
                    break

        self._each("step", step_one, [(env, env) for env in range(count) if env not in self.idle])
        return Transition(sight, reward, terminated, truncated, metrics)

    def observed(self, env: int) -> dict[int, Any]:
        return {self._slots[env][agent]: seen for agent, seen in self._latest[env].observations.items()}

    def _each(
        self, activity: str, function: Callable[[int, int], None], places: list[tuple[int, int]]
    ) -> None:
        """`places` pairs each env with its row."""
        hosts = self.hosts
        begun = (
            [hosts[env].start(activity, function, env, row) for env, row in places] if self._together else []
        )
        for number, (env, row) in enumerate(places):
            try:
                begun[number].result() if begun else hosts[env].call(activity, function, env, row)
            except Exception as error:
                self.on_fault(Fault([env], error))

    def _record(self, sight: Sight, row: int, env: int, outcome: Outcome) -> None:
        self._latest[env], slots = outcome, self._slots[env]
        if outcome.cut:
            self._encoder.write(sight, row, slots, outcome.cut, outcome.infos, over=True)
            sight.cut[row], sight.present[row] = sight.present[row], False
        over = outcome.terminated or outcome.truncated
        self._encoder.write(sight, row, slots, outcome.observations, outcome.infos, over)
        # Nothing is learned from the state after a termination, and some envs have none then.
        if self._read_state is not None and outcome.observations and not outcome.terminated:
            state = self._read_state(self._adapters[env], outcome)
            try:
                self._write_state(state, sight.state[row], sight.state_pixels[row])
            except (ValueError, KeyError, IndexError, TypeError) as error:
                message = f"The global state does not fit its space: {error}."
                raise BadSample(message, sample_of(state, "state")) from error


def _number(agent: Any, reward: Any) -> float:
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError, RuntimeError):
        message = f"The reward of {agent!r} must be one number, not {reward!r}."
        raise BadSample(message, sample_of(reward, "reward")) from None


def _find_state(
    adapter: Adapter, first: Outcome, observed: list[Any]
) -> tuple[StateReader | None, spaces.Space]:
    if observed and all(map(carries_state, observed)):
        return lambda _, outcome: next(iter(outcome.observations.values()))["state"], observed[0]["state"]
    try:
        state = adapter.inner.state() if callable(getattr(adapter.inner, "state", None)) else None
    except (NotImplementedError, AttributeError) as error:
        # PettingZoo's stub reads `metadata` to word its refusal, and many envs have none.
        if getattr(error, "name", "metadata") != "metadata":
            raise
        state = None
    if state is None:
        return None, spaces.Tuple([])
    declared = getattr(adapter.inner, "state_space", None)
    space = declared if isinstance(declared, spaces.Space) else space_like(state)
    return lambda adapter, _: adapter.inner.state(), space
