"""Single envs, stacked into arrays."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.envs.adapters import Adapter, Outcome, adapt
from marl.envs.batch import EnvBatch, Groups, Transition
from marl.envs.encoding import Encoder, Sight
from marl.envs.groups import Agent, agent_name, form_team
from marl.envs.host import Host
from marl.envs.spaces import Actions, carries_state, layout_of, size_of, writer_of
from marl.errors import EnvError

StateReader = Callable[[Adapter, Outcome], Any]


class StackedBatch(EnvBatch):
    """With `together`, envs that have threads of their own step at the same time."""

    def __init__(self, hosts: list[Host], groups: Groups, together: bool) -> None:
        self.hosts, self.num_envs, self._together = hosts, len(hosts), together
        self._adapters = [adapt(host.env) for host in hosts]
        self._acting: list[Iterable[Any]] = [()] * len(hosts)
        hosts[0].call("the first reset", self._survey, self._adapters[0], hosts[0].context.seed, groups)

    def _survey(self, adapter: Adapter, seed: int, groups: Groups) -> None:
        """Resets once, since agents and a state are often known only then."""
        first = adapter.reset(seed)
        ids = adapter.agents(first)
        pairs = [adapter.spaces_of(id) for id in ids]
        agents = [
            Agent(agent_name(id), layout_of(observed), Actions.of(acted))
            for id, (observed, acted) in zip(ids, pairs, strict=True)
        ]
        self._read_state, state_space = _find_state(adapter, first, [observed for observed, _ in pairs])
        state_layout = layout_of(state_space)
        self._write_state = writer_of(state_layout)
        self.team = form_team(agents, groups or adapter.groups, size_of(state_layout))
        self._encoder = Encoder(self.team)
        self._slots = {id: slot for slot, id in enumerate(ids)}

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Sight:
        sight = Sight.empty(self.team, len(indices))

        def reset_one(env: int, row: int) -> None:
            self._record(sight, row, env, self._adapters[env].reset(seeds[row]))

        self._each("reset", reset_one, indices.tolist())
        return sight

    def step(self, actions: np.ndarray) -> Transition:
        count, rows, slots = self.num_envs, actions.tolist(), self._slots
        sight = Sight.empty(self.team, count)
        reward = np.zeros(sight.present.shape, np.float32)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        metrics: dict[str, np.ndarray] = {}

        def step_one(env: int, row: int) -> None:
            outcome = self._adapters[env].step(self._encoder.actions(self._acting[env], rows[env]))
            self._record(sight, env, env, outcome)
            for agent, value in outcome.rewards.items():
                if agent in slots:  # dicts may hold keys that are not agents
                    reward[env, slots[agent]] = value if type(value) is float else _number(agent, value)
            if outcome.terminated or outcome.truncated:
                terminated[env], truncated[env] = outcome.terminated, outcome.truncated
            for info in outcome.infos.values():
                if info and isinstance(info, dict) and isinstance(info.get("metrics"), dict):
                    for name, value in info["metrics"].items():
                        if isinstance(value, Real | np.bool_):
                            metrics.setdefault(str(name), np.full(count, np.nan))[env] = value
                    break

        self._each("step", step_one, range(count))
        return Transition(sight, reward, terminated, truncated, metrics)

    def _each(self, activity: str, function: Callable[[int, int], None], envs: Iterable[int]) -> None:
        if self._together:
            for wait in [self.hosts[env].start(activity, function, env, row) for row, env in enumerate(envs)]:
                wait()
        else:
            for row, env in enumerate(envs):
                self.hosts[env].call(activity, function, env, row)

    def _record(self, sight: Sight, row: int, env: int, outcome: Outcome) -> None:
        self._acting[env] = outcome.observations.keys()
        over = outcome.terminated or outcome.truncated
        self._encoder.write(sight, row, outcome.observations, outcome.infos, over)
        # Nothing is learned from the state after a termination, and some envs have none then.
        if self._read_state is not None and outcome.observations and not outcome.terminated:
            state = self._read_state(self._adapters[env], outcome)
            try:
                self._write_state(state, sight.state[row])
            except (ValueError, KeyError, IndexError, TypeError) as error:
                raise EnvError(f"The global state does not fit its space: {error}.") from error


def _number(agent: Any, reward: Any) -> float:
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError, RuntimeError):
        raise EnvError(f"The reward of {agent!r} must be one number, not {reward!r}.") from None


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
    space = declared if isinstance(declared, spaces.Space) else _space_like(state)
    return lambda adapter, _: adapter.inner.state(), space


def _space_like(value: Any) -> spaces.Space:
    if isinstance(value, dict):
        return spaces.Dict({key: _space_like(item) for key, item in value.items()})
    if isinstance(value, tuple):
        return spaces.Tuple(map(_space_like, value))
    return spaces.Box(-np.inf, np.inf, tuple(np.shape(value)))
