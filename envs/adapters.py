"""Brings PettingZoo, RLlib and Gymnasium envs to one interface of dicts keyed by agent."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces
from pettingzoo.utils.conversions import aec_to_parallel

from marl.envs.encoding import NOT_AGENTS
from marl.envs.spaces import sample_of
from marl.errors import BadSample, ConfigError, EnvError


class Outcome(NamedTuple):
    observations: Mapping[Any, Any]  # of the agents that act next, or would but for a truncation
    infos: Mapping[Any, Any]
    rewards: Mapping[Any, Any] = {}
    terminated: bool = False
    truncated: bool = False
    cut: Mapping[Any, Any] = {}  # the last observations of agents truncated while the others go on


class Adapter(ABC):
    groups: Mapping[str, Sequence[Any]] | None = None  # the env's own

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def agents(self, first: Outcome) -> list[Hashable]:
        """Every agent that can ever act."""

    @abstractmethod
    def spaces_of(self, agent: Hashable) -> tuple[spaces.Space, spaces.Space]:
        """Observation and action space."""

    @abstractmethod
    def reset(self, seed: int) -> Outcome: ...

    @abstractmethod
    def step(self, actions: dict[Any, Any]) -> Outcome: ...

    @property
    def inner(self) -> Any:
        """The object that may have `state()` and `state_space`."""
        return self.env

    @property
    def core(self) -> Any:
        """The env inside its wrappers."""
        return getattr(self.env, "unwrapped", self.env)

    def render(self, insist: bool) -> np.ndarray | None:
        core = self.core
        if getattr(core, "render_mode", None) != "rgb_array":
            modes = getattr(core, "metadata", {}).get("render_modes")
            if not insist or (modes and "rgb_array" not in modes):
                return None
            core.render_mode = "rgb_array"
        try:
            return core.render()  # wrappers may hold on to the old mode
        except NotImplementedError:
            return None


def adapt(env: Any) -> Adapter:
    # RLlib's classes are told by name, since this package must work without Ray.
    lineage = {kind.__name__ for kind in type(env).__mro__ if kind.__module__.startswith("ray.rllib")}
    if "GroupAgentsWrapper" in lineage:
        # That wrapper sums rewards and raises once a member dies, so keep only its groups.
        adapter = adapt(env.env)
        adapter.groups = env.groups
        if isinstance(adapter, RLlibAdapter):
            adapter.wrapper = env
        return adapter
    if "ParallelPettingZooEnv" in lineage:
        return adapt(env.par_env)
    if "PettingZooEnv" in lineage:
        return adapt(env.env)
    if "MultiAgentEnv" in lineage:
        return RLlibAdapter(env)
    if isinstance(env, pettingzoo.ParallelEnv):
        return PettingZooAdapter(env)
    if isinstance(env, pettingzoo.AECEnv):
        if not getattr(env, "metadata", {}).get("is_parallelizable"):
            raise ConfigError(
                f"{type(env.unwrapped).__name__} is a turn-based (AEC) env that PettingZoo cannot make "
                "parallel. marl trains agents that act at the same time."
            )
        return PettingZooAdapter(aec_to_parallel(env))
    if isinstance(env, gymnasium.Env):
        return GymnasiumAdapter(env)
    raise ConfigError(
        f"The env's creator returned a {type(env).__name__}. It must be a PettingZoo ParallelEnv, an RLlib "
        "MultiAgentEnv, a Gymnasium Env or a marl.envs.BatchedEnv."
    )


class PettingZooAdapter(Adapter):
    def agents(self, first: Outcome) -> list[Hashable]:
        if not hasattr(self.env, "possible_agents"):
            raise ConfigError(f"{type(self.env).__name__} must list its agents in `possible_agents`.")
        return list(self.env.possible_agents)

    def spaces_of(self, agent: Hashable) -> tuple[spaces.Space, spaces.Space]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def reset(self, seed: int) -> Outcome:
        observations, infos = _unpack(self.env.reset(seed=seed), 2, "reset")
        return Outcome(_only(observations, getattr(self.env, "agents", observations)), infos)

    def step(self, actions: dict[Any, Any]) -> Outcome:
        observations, rewards, terminated, truncated, infos = _unpack(self.env.step(actions), 5, "step")
        living = getattr(self.env, "agents", actions)
        if not actions.keys() <= rewards.keys() and (
            unpaid := [a for a in living if a in actions.keys() - rewards]
        ):
            message = f"The agent {unpaid[0]!r} acted and is alive, but has no reward."
            raise BadSample(message, sample_of(dict(rewards), "reward"))
        # Some envs never empty `agents`, so the flags count too.
        if living and not (any(terminated.values()) or any(truncated.values())):
            return Outcome(_only(observations, living), infos, rewards)
        living = [agent for agent in living if not (terminated.get(agent) or truncated.get(agent))]
        cut = _cut(actions, terminated, truncated)
        if living:
            return Outcome(_only(observations, living), infos, rewards, cut=_last(observations, cut))
        return Outcome(_last(observations, cut), infos, rewards, not cut, bool(cut))


class RLlibAdapter(Adapter):
    """Also for older envs: one space for all, no list of agents, no `seed`, and four results a step."""

    wrapper: Any = None  # from `with_agent_groups`, which may be where the spaces are

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        parameters = inspect.signature(env.reset).parameters.values()
        self._takes_seed = any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)
        self._finished: set[Hashable] = set()

    def agents(self, first: Outcome) -> list[Hashable]:
        env = self.env
        listed = list(env.possible_agents or env.observation_spaces or ())
        unordered = getattr(env, "_agent_ids", None) or ()
        if not listed or set(listed) == set(unordered):  # a set's order differs between processes
            listed = sorted(unordered, key=repr)
        if listed:
            return listed
        grouped = [agent for members in (self.groups or {}).values() for agent in members]
        return list(dict.fromkeys([*grouped, *sorted(first.observations, key=repr)]))

    def spaces_of(self, agent: Hashable) -> tuple[spaces.Space, spaces.Space]:
        return self._space(agent, "observation"), self._space(agent, "action")

    def _space(self, agent: Hashable, kind: str) -> spaces.Space:
        own = getattr(self.env, f"get_{kind}_space")(agent)
        for group, members in (self.groups or {}).items():
            joint = getattr(self.wrapper, f"{kind}_space", None)
            joint = joint[group] if isinstance(joint, spaces.Dict) and group in joint.spaces else joint
            # The group's space comes first: old envs often keep a stale one of their own.
            if agent in members and isinstance(joint, spaces.Tuple) and len(joint) == len(members):
                return joint[list(members).index(agent)]
        if own is None:
            raise ConfigError(f"{type(self.env).__name__} has no {kind} space for the agent {agent!r}.")
        return own

    def reset(self, seed: int) -> Outcome:
        self._finished.clear()
        if self._takes_seed:
            result = self.env.reset(seed=seed)
        else:
            if callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            result = self.env.reset()
        observations, infos = (result, {}) if isinstance(result, dict) else _unpack(result, 2, "reset")
        return Outcome(_without_common(observations), infos)

    def step(self, actions: dict[Any, Any]) -> Outcome:
        result = self.env.step(actions)
        if len(result) == 4:
            result = (*result[:3], {}, result[3])
        observations, rewards, terminated, truncated, infos = _unpack(result, 5, "step")
        eventless = not (self._finished or any(terminated.values()) or any(truncated.values()))
        if eventless and observations.keys().isdisjoint(NOT_AGENTS):
            return Outcome(dict(observations), infos, rewards)
        before = [agent for agent in _without_common(observations) if agent not in self._finished]
        for flags in (terminated, truncated):
            self._finished.update(agent for agent, flag in flags.items() if flag)
        living = [agent for agent in before if agent not in self._finished]
        all_done = not living and all(agent in self._finished for agent in actions) and bool(actions)
        if not (terminated.get("__all__") or truncated.get("__all__")) and not (
            all_done and "__all__" not in terminated
        ):
            last = _last(observations, _cut(before, terminated, truncated))
            return Outcome(_only(observations, living), infos, rewards, cut=last)
        # An env may leave out the last observations, so those who acted count too.
        cut = [agent for agent in {**dict.fromkeys(before), **actions} if not terminated.get(agent)]
        if terminated.get("__all__"):
            # Many envs set it for any end, and tell a time limit only agent by agent.
            cut = [] if truncated.get("__all__") else [agent for agent in cut if truncated.get(agent)]
        return Outcome(_last(observations, cut), infos, rewards, not cut, bool(cut))


class GymnasiumAdapter(Adapter):
    """A Tuple of actions means one entry per agent; any other env is a team of one."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._team = isinstance(env.action_space, spaces.Tuple)
        count = len(env.action_space) if self._team else 1
        if self._team and not (
            isinstance(env.observation_space, spaces.Tuple) and len(env.observation_space) == count
        ):
            raise ConfigError(
                f"A Tuple of {count} action spaces means {count} agents, so the observation space must be a "
                f"Tuple of {count} too, not {env.observation_space}."
            )
        self._agents: list[Hashable] = [f"agent_{index}" for index in range(count)]

    @property
    def inner(self) -> Any:
        return self.env.unwrapped

    def agents(self, first: Outcome) -> list[Hashable]:
        return self._agents

    def spaces_of(self, agent: Hashable) -> tuple[spaces.Space, spaces.Space]:
        if not self._team:
            return self.env.observation_space, self.env.action_space
        index = self._agents.index(agent)
        return self.env.observation_space[index], self.env.action_space[index]

    def reset(self, seed: int) -> Outcome:
        return Outcome(*self._by_agent(*_unpack(self.env.reset(seed=seed), 2, "reset")))

    def step(self, actions: dict[Any, Any]) -> Outcome:
        action = tuple(actions.values()) if self._team else actions["agent_0"]
        observation, reward, terminated, truncated, info = _unpack(self.env.step(action), 5, "step")
        rewards = reward if isinstance(reward, list | tuple) else np.broadcast_to(reward, len(self._agents))
        over = np.logical_or(terminated, truncated).all()
        terminated = bool(np.all(terminated))
        paid = dict(zip(self._agents, rewards, strict=True))
        return Outcome(*self._by_agent(observation, info), paid, terminated, over and not terminated)

    def _by_agent(self, observation: Any, info: dict[str, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
        if not self._team:
            return {"agent_0": observation}, {"agent_0": info}
        infos: dict[Any, Any] = {"__common__": info}
        for key in {"action_mask", "targets"} & info.keys():
            for agent, own in zip(self._agents, info[key], strict=True):
                infos.setdefault(agent, {})[key] = own
        return dict(zip(self._agents, observation, strict=True)), infos


def _unpack(result: Any, count: int, method: str) -> Sequence[Any]:
    if not isinstance(result, (tuple, list)) or len(result) != count:
        wanted = "observation, info" if count == 2 else "observation, reward, terminated, truncated, info"
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise EnvError(f"{method}() must return ({wanted}), not {found}.")
    return result


def _only(observations: Mapping[Any, Any], agents: Any) -> dict[Any, Any]:
    try:
        return {agent: observations[agent] for agent in agents}
    except KeyError as error:
        sample = sample_of(dict(observations), "observation")
        raise BadSample(f"The agent {error} is alive, but has no observation.", sample) from None


def _cut(agents: Any, terminated: Mapping[Any, Any], truncated: Mapping[Any, Any]) -> list[Any]:
    return [agent for agent in agents if truncated.get(agent) and not terminated.get(agent)]


def _last(observations: Mapping[Any, Any], agents: list[Any]) -> dict[Any, Any]:
    """Some envs leave out the observations that follow the last step."""
    return {agent: observations[agent] for agent in agents if agent in observations}


def _without_common(observations: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return {agent: value for agent, value in observations.items() if agent not in NOT_AGENTS}
