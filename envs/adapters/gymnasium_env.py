"""The adapter for Gymnasium and old gym envs: one agent, or several whose spaces have an entry for each."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.envs.adapters import results
from marl.envs.adapters.base import Adapter, UserEnv
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.adapters.results import ALL, COMMON, TIME_LIMIT, ByAgent, Outcome, Results
from marl.envs.adapters.wrappers import layers
from marl.envs.specs.spaces import MASK_KEY, EnvValue, sample_of
from marl.errors import BadSample, ConfigError

LONE = "agent_0"
AgentSpaces = dict[Hashable, tuple[spaces.Space, spaces.Space]]  # observation and action space


class GymnasiumAdapter(Adapter):
    """A Gymnasium or gym Env. With `max_agents`, its lists of spaces may grow at a reset."""

    max_agents: int | None = None

    def __init__(self, env: UserEnv) -> None:
        super().__init__(env)
        self._spaces: AgentSpaces = {}  # of every agent that can ever act
        self._playing: list[Hashable] = []  # in this episode
        self._shown: list[Hashable] = []  # the agents in the latest observation
        self._container: type | None = None  # the type of the joint action; None for a single agent
        self._latest: dict[Hashable, object] = {}  # last actions; the env needs one for finished agents too

    @property
    def has_lists(self) -> bool:
        """Whether the action space is a list, whose length may change."""
        return isinstance(self.env.action_space, list)

    def agents(self, first: Outcome) -> list[Hashable]:
        return list(self._spaces)

    def spaces_of(self, agent: Hashable) -> tuple[spaces.Space, spaces.Space]:
        return self._spaces[agent]

    def _reset(self, seed: int) -> Outcome:
        return self._first_outcome(self._call_reset(self.reset_options, seed))

    def _first_outcome(self, result: EnvValue) -> Outcome:
        if not self._spaces or self.has_lists:  # UnrealZoo knows its agents only after a reset
            self._read_spaces()
        observation, info = result if _has_info(result, self._observation_space) else (result, {})
        observations = self._by_agent(observation)
        playing = [agent for agent in self._playing if agent in observations]
        return Outcome(results.only(observations, playing), self._infos(info))

    def _step(self, actions: dict[Hashable, object]) -> Outcome:
        acted, playing = list(actions), self._playing
        returned = self.env.step(self._joined(actions))
        observation, reward, terminated, truncated, info = results.five_results(returned)
        terminated, truncated, reward = map(self._named, (terminated, truncated, reward))
        seen = None if observation is None else self._by_agent(observation)
        result = (seen, reward, terminated, truncated, self._infos(info))
        step = self._results(result, playing, acted)
        self._check_keys(step)
        if step.terminated.get(ALL) or step.truncated.get(ALL):
            step = step.with_all_spread(playing)
        outcome = step.outcome_by_flags(acted, [agent for agent in playing if agent in step.observations])
        if isinstance(step.rewards, results.OneReward):
            return outcome
        # A finished agent's last reward may stay in the row for the rest of the episode.
        paid = {a: value for a, value in step.rewards.items() if a in acted or a in outcome.observations}
        return outcome._replace(rewards=paid)

    def _state_holders(self) -> list[UserEnv]:
        return [*layers(self.env), self.core]

    def _check_keys(self, step: Results) -> None:
        """Raises if rewards or flags are keyed by no known agent, since they would be silently dropped."""
        for name, values in (("reward", step.rewards), ("flag", step.terminated), ("flag", step.truncated)):
            if values and values.keys().isdisjoint([*self._playing, ALL]):
                wanted = f"one value, or one for each agent ({', '.join(map(repr, self._playing))})"
                message = f"A {name} must be {wanted}, not {dict(values)!r}."
                raise BadSample(message, sample_of(dict(values), name))

    def _read_spaces(self) -> None:
        observed, acted = as_gymnasium(self.env.observation_space), as_gymnasium(self.env.action_space)
        team = _team_spaces(observed, acted, self.has_lists)
        self._observation_space, self._playing = observed, list(team or [LONE])
        if team:
            self._container = dict if isinstance(acted, spaces.Dict) else list if self.has_lists else tuple
        self.numbers_agents = self._container is not dict
        if not self._spaces:
            self._spaces = team or {LONE: (observed, acted)}
            for index in range(len(self._spaces), self.max_agents or 0):
                self._spaces[f"agent_{index}"] = self._spaces[self._playing[-1]]
        if len(self._playing) > (self.max_agents or len(self._spaces)):
            raise ConfigError(
                f"The env now has {len(self._playing)} agents, but the limit is "
                f"{self.max_agents or len(self._spaces)}. Set max_agents to the largest possible number."
            )

    def _joined(self, actions: dict[Hashable, object]) -> object:
        if self._container is None:
            return actions[LONE]
        self._latest |= actions
        if self._container is dict:
            return {agent: self._latest[agent] for agent in self._shown}
        return self._container(self._latest[agent] for agent in self._playing)

    def _by_agent(self, observation: object) -> ByAgent:
        if self._container is None:
            return {LONE: observation}
        observations = results.observations_by_agent(self._named(observation), self._playing)
        self._shown = [agent for agent in self._playing if agent in observations]
        return observations

    def _named(self, value: object) -> object:
        """Replaces integer keys with agent names, if the env's agents are identified by position."""
        if self._container is dict or not isinstance(value, Mapping):
            return value
        return {f"agent_{k}" if isinstance(k, int | np.integer) else k: each for k, each in value.items()}

    def _infos(self, info: object) -> ByAgent:
        if not isinstance(info, Mapping):
            return results.infos_by_agent(info, self._playing)
        if self._container is None:
            return {LONE: dict(info)}
        named: EnvValue = self._named(info)
        infos = {id: dict(named[id]) for id in self._playing if isinstance(named.get(id), Mapping)}
        by_agent = {MASK_KEY, "targets"}
        if np.ndim(info.get(TIME_LIMIT, False)):
            by_agent.add(TIME_LIMIT)
        for key in by_agent & info.keys():
            for agent, own in results.observations_by_agent(self._named(info[key]), self._playing).items():
                infos.setdefault(agent, {})[key] = own
        return {COMMON: dict(info)} | infos


def _team_spaces(observed: spaces.Space, acted: spaces.Space, listed: bool) -> AgentSpaces:
    """Each agent's spaces. Empty for a single agent, whose Tuple or Dict holds the parts of one action."""
    if isinstance(acted, spaces.Dict):
        if isinstance(observed, spaces.Dict) and set(observed.keys()) == set(acted.keys()):
            return {key: (observed[key], acted[key]) for key in acted}
        return {}
    if not isinstance(acted, spaces.Tuple):
        return {}
    views: list[spaces.Space] = list(observed) if isinstance(observed, spaces.Tuple) else []
    if isinstance(observed, spaces.Box) and _stacks_views(observed, acted, listed):
        dtype: Any = observed.dtype
        views = [spaces.Box(*bounds, dtype=dtype) for bounds in zip(observed.low, observed.high, strict=True)]
    if len(views) == len(acted):
        return {f"agent_{index}": pair for index, pair in enumerate(zip(views, acted, strict=True))}
    if listed:
        raise ConfigError(
            f"A list of {len(acted)} action spaces means {len(acted)} agents, so the observation space must "
            f"be a list of {len(acted)} too, not {observed}."
        )
    return {}


def _stacks_views(observed: spaces.Box, acted: spaces.Tuple, listed: bool) -> bool:
    """Whether the Box's first axis runs over agents."""
    if observed.low.ndim < 2 or len(observed.low) != len(acted):
        return False
    one_image = observed.dtype == np.uint8 and observed.low.ndim == 3  # a channels-first image
    return listed or (all(each == acted[0] for each in acted) and not one_image)


def _has_info(result: object, space: spaces.Space) -> bool:
    """Whether `reset` returned `(observation, info)`, as opposed to a two-part observation."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        return False
    second = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
    if isinstance(result[1], Mapping):
        if not (isinstance(second, spaces.Dict) and result[1].keys() >= set(second.keys())):
            return True
        first = result[0]
        return isinstance(first, tuple | list) and any(isinstance(each, Mapping) for each in first[1:])
    if isinstance(result[1], list | tuple) and not isinstance(second, spaces.Tuple | spaces.Sequence):
        return all(isinstance(each, Mapping) for each in result[1])
    return result[1] is None
