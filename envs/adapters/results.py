"""Normalises the many forms that `reset` and `step` results take into dicts keyed by agent."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from marl.envs.specs.spaces import EnvValue, plain_array, sample_of
from marl.errors import BadSample, EnvError

ALL, COMMON = NOT_AGENTS = ("__all__", "__common__")
TIME_LIMIT = "TimeLimit.truncated"  # how old gym's info says that `done` is a truncation
AgentIds = Sequence[Hashable]
ByAgent = Mapping[Hashable, EnvValue]
NOBODY: ByAgent = {}
# Prebuilt for the isinstance checks of every step, since abstract classes and unions are slow.
MAPPINGS, SEQUENCES = (dict, Mapping), (tuple, list)


class OneReward(dict[Hashable, EnvValue]):
    """Rewards by agent, marked as having been one shared number in the env's result."""


class Outcome(NamedTuple):
    """The normalised result of a reset or a step."""

    observations: ByAgent  # of the agents that act next, or that were just truncated
    infos: ByAgent
    rewards: ByAgent = NOBODY
    terminated: bool = False
    truncated: bool = False
    cut: ByAgent = NOBODY  # the last observations of agents truncated while the others go on
    state: EnvValue = None  # the global state, if the adapter `reads_state`


class Results(NamedTuple):
    """One step's five results by agent. The flags may also hold `__all__`, and the infos `__common__`."""

    observations: ByAgent
    rewards: ByAgent
    terminated: ByAgent
    truncated: ByAgent
    infos: ByAgent

    def with_time_limit(self, agents: AgentIds) -> "Results":
        """A copy in which the terminations of these `agents` are truncations."""
        ended = [agent for agent in agents if self.terminated.get(agent) or self.terminated.get(ALL)]
        if not ended:
            return self
        return self._replace(
            terminated={**self.terminated, **dict.fromkeys(ended, False)},
            truncated={**self.truncated, **dict.fromkeys(ended, True)},
        )

    def with_all_spread(self, agents: AgentIds) -> "Results":
        """A copy in which each of the `agents` that has no flag set takes the flags of `__all__`."""
        terminated, truncated = dict(self.terminated), dict(self.truncated)
        for agent in agents:
            if not (terminated.get(agent) or truncated.get(agent)):
                terminated[agent], truncated[agent] = terminated.get(ALL, False), truncated.get(ALL, False)
        return self._replace(terminated=terminated, truncated=truncated)

    def out_of_time(self, agents: AgentIds) -> list[Hashable]:
        """The `agents` for which `TimeLimit.truncated` is set, in their own info or the common one."""
        everyone = any(np.all(self.infos.get(key, {}).get(TIME_LIMIT)) for key in NOT_AGENTS)
        return [agent for agent in agents if everyone or np.all(self.infos.get(agent, {}).get(TIME_LIMIT))]

    def truncated_among(self, agents: AgentIds) -> list[Hashable]:
        """The `agents` that are truncated and not terminated."""
        return [agent for agent in agents if self.truncated.get(agent) and not self.terminated.get(agent)]

    def outcome(self, living: AgentIds, cut: AgentIds, over: bool) -> Outcome:
        """Builds the Outcome in which the `living` agents act next and the `cut` agents are truncated."""
        last = {agent: self.observations[agent] for agent in cut if agent in self.observations}  # if given
        if over:
            return Outcome(last, self.infos, self.rewards, not cut, bool(cut))
        return Outcome(only(self.observations, living), self.infos, self.rewards, cut=last)

    def outcome_by_flags(self, acted: AgentIds, candidates: AgentIds) -> Outcome:
        """Builds the Outcome from the flags: the episode continues while any of `candidates` is not done."""
        living = [each for each in candidates if not (self.terminated.get(each) or self.truncated.get(each))]
        return self.outcome(living, self.truncated_among(acted), over=not living)


def only(observations: ByAgent, agents: Iterable[Hashable]) -> ByAgent:
    """Selects these agents' observations, and raises BadSample if one is missing."""
    try:
        return {agent: observations[agent] for agent in agents}
    except KeyError as error:
        sample = sample_of(dict(observations), "observation")
        raise BadSample(f"The agent {error} is alive, but has no observation.", sample) from None


def five_results(result: object) -> Sequence[EnvValue]:
    """A step's observation, reward, terminated, truncated and info. Also accepts old gym's four results."""
    if isinstance(result, SEQUENCES) and len(result) in (4, 5):
        return result if len(result) == 5 else (*result[:3], False, result[3])
    found = f"{len(result)} values" if isinstance(result, SEQUENCES) else f"a {type(result).__name__}"
    raise EnvError(
        "step() must return (observation, reward, terminated, truncated, info), or (observation, reward, "
        f"done, info), not {found}."
    )


def is_uneventful(step: Results) -> bool:
    """The fast path's test: the results are already plain dicts, with no flag set and no info."""
    observations, rewards, terminated, truncated, infos = step
    if not type(observations) is type(rewards) is type(terminated) is type(truncated) is type(infos) is dict:
        return False
    for flag in (*terminated.values(), *truncated.values()):
        if flag is not False:
            return False
    return not (infos or ALL in rewards or COMMON in rewards)


def observations_by_agent(observations: EnvValue, agents: AgentIds) -> ByAgent:
    """Observations by agent, from a dict, or from a list or stacked array in the order of `agents`."""
    if isinstance(observations, MAPPINGS):
        return observations
    if not hasattr(observations, "__len__") or len(observations) != len(agents):
        message = f"The observations must be a dict by agent, or a list of {len(agents)}, one per agent."
        raise BadSample(message, sample_of(observations, "observation"))
    return dict(zip(agents, observations, strict=True))


def rewards_by_agent(rewards: object, agents: AgentIds, acted: AgentIds) -> ByAgent:
    """Rewards by agent, from a dict, one number for all who `acted`, or a list over `acted` or `agents`."""
    if not isinstance(rewards, MAPPINGS):
        values = _row(rewards, agents, acted, "reward")
        return OneReward.fromkeys(acted, values[0]) if len(values) == 1 else _named(values, agents, acted)
    if len(rewards) == 1 and (key := next(iter(rewards))) in NOT_AGENTS:
        return OneReward.fromkeys(acted, rewards[key])
    return rewards


def flags_by_agent(flags: object, agents: AgentIds, acted: AgentIds, name: str) -> ByAgent:
    """Done flags by agent. A single flag applies to every agent and to `__all__`."""
    if isinstance(flags, MAPPINGS):
        for flag in flags.values():
            if type(flag) is not bool:
                return {key: bool(_row(each, [key], [key], name)[0]) for key, each in flags.items()}
        return flags
    values = [flags] if type(flags) is bool else _row(flags, agents, acted, name)
    if len(values) == 1:
        return dict.fromkeys([*agents, ALL], True) if values[0] else {}
    return _named(list(map(bool, values)), agents, acted)


def infos_by_agent(infos: object, agents: AgentIds, acted: AgentIds = ()) -> ByAgent:
    """Infos by agent. Entries that belong to no agent go under `__common__`."""
    if type(infos) is dict and not infos:
        return infos
    if isinstance(infos, (*SEQUENCES, np.ndarray)) and len(infos) in (1, len(agents), len(acted)):
        infos = {COMMON: infos[0]} if len(infos) == 1 < len(agents) else _named(list(infos), agents, acted)
    if not isinstance(infos, MAPPINGS):
        return {}
    known = set(agents)  # a list would compare ids, which fails between a tuple and a NumPy integer
    if all(type(info) is dict and key in known for key, info in infos.items()):
        return infos
    sorted_out: dict[Hashable, dict[Hashable, object]] = {}
    for key, info in infos.items():
        if not isinstance(info, Mapping) or key == "metrics":
            if key not in known:
                sorted_out.setdefault(COMMON, {})[key] = info
        elif key not in known and info and all(inner in known for inner in info):  # one quantity, by agent
            for agent, value in info.items():
                sorted_out.setdefault(agent, {})[key] = value
        else:
            sorted_out.setdefault(key, {}).update(info)
    return sorted_out


def number(agent: Hashable, reward: object) -> float:
    """Converts an agent's reward to a float, from anything that holds one number. None counts as 0."""
    try:
        return 0.0 if reward is None else float(plain_array(reward).item())
    except (TypeError, ValueError, RuntimeError):
        message = f"The reward of {agent!r} must be one number, not {reward!r}."
        raise BadSample(message, sample_of(reward, "reward")) from None


def _named(values: Sequence[object], agents: AgentIds, acted: AgentIds) -> ByAgent:
    if len(values) != len(agents):
        agents = [agent for agent in agents if agent in acted]
    return dict(zip(agents, values, strict=True))


def _row(value: object, agents: AgentIds, acted: AgentIds, name: str) -> list[object]:
    """Flattens `value` to a list, which must have one entry, one per agent, or one per agent that acted."""
    try:
        parts = value if isinstance(value, list | tuple) else [value]
        values = [each for part in parts for each in plain_array(part).reshape(-1).tolist()]
    except (TypeError, ValueError, RuntimeError):
        values = []
    if not values or len(values) not in (1, len(agents), len(acted)):
        wanted = f"one value, or one for each of the {len(agents)} agents" if len(agents) > 1 else "one value"
        raise BadSample(f"The {name} must be {wanted}, not {value!r}.", sample_of(value, name))
    return values
