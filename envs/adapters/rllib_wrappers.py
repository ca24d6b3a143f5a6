"""Adapters for subclasses of RLlib's wrappers that override `step` or `reset`, and so cannot be unwrapped."""

from collections.abc import Hashable, Mapping
from typing import Any

from gymnasium.spaces import Space

from marl.envs.adapters.base import UserEnv
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.adapters.results import ByAgent, Outcome, five_results, number
from marl.envs.adapters.rllib_env import RLlibAdapter

GROUP_INFO, GROUP_REWARDS = "_group_info", "_group_rewards"  # RLlib's keys in a group's info


class WrappedZooAdapter(RLlibAdapter):
    """Adapts RLlib's wrapper of the PettingZoo env `zoo`, which lists only the initial agents, unordered."""

    def __init__(self, env: UserEnv, zoo: UserEnv) -> None:
        super().__init__(env)
        self._zoo, self.wrappers = zoo, [env]

    @property
    def core(self) -> UserEnv:
        return getattr(self._zoo, "unwrapped", self._zoo)

    def agents(self, first: Outcome) -> list[Hashable]:
        listed, possible = super().agents(first), list(self._zoo.possible_agents)
        if not set(listed) <= set(possible):  # the subclass has agents of its own
            return listed
        hidden = set(self._zoo.agents) - {*listed, *first.observations}  # the wrapper controls these itself
        return [agent for agent in possible if agent not in hidden]

    def _space(self, agent: Hashable, kind: str) -> Space:
        if agent in self.env.possible_agents or agent not in self._zoo.possible_agents:
            return super()._space(agent, kind)
        return as_gymnasium(getattr(self._zoo, f"{kind}_space")(agent))

    def _listed_agents(self) -> list[Hashable]:
        is_alike = set(self.env.possible_agents) <= set(possible := list(self._zoo.possible_agents))
        return possible if is_alike else super()._listed_agents()

    def _state_holders(self) -> list[UserEnv]:
        return [*self.wrappers, self._zoo]


class Ungrouped:
    """Presents a GroupAgentsWrapper per agent, while stepping it per group. Forwards other attributes."""

    def __init__(self, wrapper: UserEnv) -> None:
        self._wrapper, self._groups = wrapper, dict(wrapper.groups)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper.env, name)

    def reset(self, **keywords: object) -> tuple[ByAgent, ByAgent]:
        """Resets the wrapper, and returns its observations and infos by agent."""
        result = self._wrapper.reset(**keywords)
        observations, infos = (result, {}) if isinstance(result, Mapping) else result
        return self._parted(observations), self._infos(infos)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        """Steps the wrapper. Any reward that the subclass adds for a group is split among its members."""
        joined = dict(actions)
        for group, members in self._groups.items():
            if all(agent in actions for agent in members):
                joined[group] = [joined.pop(agent) for agent in members]
        observations, rewards, terminated, truncated, infos = five_results(self._wrapper.step(joined))
        rewards = dict(rewards)
        for group in rewards.keys() & self._groups.keys():
            count = len(self._groups[group])
            own = [number(group, each) for each in infos.get(group, {}).get(GROUP_REWARDS, [0] * count)]
            rewards[group] = [each + (number(group, rewards[group]) - sum(own)) / count for each in own]
        flags = self._spread(terminated), self._spread(truncated or {})
        return self._parted(observations), self._parted(rewards), *flags, self._infos(infos)

    def _parted(self, values: ByAgent) -> ByAgent:
        parted: dict[Hashable, object] = {}
        for key, value in values.items():
            parted.update(zip(self._groups[key], value, strict=True) if key in self._groups else {key: value})
        return parted

    def _spread(self, values: ByAgent) -> ByAgent:
        return {agent: value for key, value in values.items() for agent in self._groups.get(key, [key])}

    def _infos(self, infos: ByAgent) -> ByAgent:
        listed = dict(infos)
        for group in infos.keys() & self._groups.keys():
            added = {k: each for k, each in infos[group].items() if k not in (GROUP_INFO, GROUP_REWARDS)}
            own = infos[group].get(GROUP_INFO, [{}] * len(self._groups[group]))
            listed[group] = [{**each, **added} for each in own]
        return self._parted(listed)
