"""The adapter for RLlib's MultiAgentEnv, from any version of Ray."""

import logging
from collections.abc import Hashable

from gymnasium import spaces

from marl.envs.adapters.base import Adapter, UserEnv
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.adapters.results import ALL, NOT_AGENTS, ByAgent, Outcome, Results, five_results
from marl.envs.adapters.wrappers import classes_from, layers
from marl.envs.specs.spaces import EnvValue
from marl.errors import ConfigError

logger = logging.getLogger("marl")


class RLlibAdapter(Adapter):
    """Adapts a MultiAgentEnv, including old ones with shared spaces, no agent list and four results."""

    wrapper: object = None  # from `with_agent_groups`; it may hold the spaces

    def __init__(self, env: UserEnv) -> None:
        super().__init__(env)
        self._finished: set[Hashable] = set()
        self._gone: set[Hashable] = set()  # finished, and missing from an observation since
        self._warned = False
        self._order: list[Hashable] = []  # the order of agents in results that are lists
        # RLlib's wrappers of PettingZoo set no `__all__` where one agent terminates and another is truncated.
        self._misses_ends = any(classes_from("pettingzoo", each) for each in layers(env)[1:])

    def agents(self, first: Outcome) -> list[Hashable]:
        listed = list(self._attribute("possible_agents") or self._attribute("observation_spaces") or ())
        unordered = self._attribute("_agent_ids") or ()
        if not listed or set(listed) == set(unordered):  # a set's order differs between processes
            listed = sorted(unordered, key=repr)
        if listed:
            return listed
        grouped = [agent for members in (self.groups or {}).values() for agent in members]
        return list(dict.fromkeys([*grouped, *sorted(first.observations, key=repr)]))

    def spaces_of(self, agent: Hashable) -> tuple[spaces.Space, spaces.Space]:
        return self._space(agent, "observation"), self._space(agent, "action")

    def _reset(self, seed: int) -> Outcome:
        self._finished, self._gone = set(), set()
        observations, infos = self._dict_reset(seed)
        self._order = self._listed_agents()
        return Outcome(_without_common(observations), infos)

    def _step(self, actions: dict[Hashable, object]) -> Outcome:
        acted = list(actions)  # copy first, since some envs empty the dict
        step = self._results(five_results(self.env.step(actions)), self._order or acted, acted)
        observations, rewards, terminated, truncated, infos = step
        eventless = not (self._finished or any(terminated.values()) or any(truncated.values()))
        if eventless and observations.keys().isdisjoint(NOT_AGENTS):
            return Outcome(dict(observations), infos, rewards)
        self._readmit(step)
        before = [agent for agent in _without_common(observations) if agent not in self._finished]
        for flags in (terminated, truncated):
            self._finished.update(agent for agent, flag in flags.items() if flag)
        living = [agent for agent in before if agent not in self._finished]
        all_done = not living and bool(acted) and self._finished.issuperset(acted)
        is_untold = ALL not in terminated or self._misses_ends
        if not (terminated.get(ALL) or truncated.get(ALL) or (all_done and is_untold)):
            return step.outcome(living, step.truncated_among(before), over=False)
        # An env may leave out the last observations, so those who acted count too.
        cut = [agent for agent in dict.fromkeys([*before, *acted]) if not terminated.get(agent)]
        if terminated.get(ALL):
            # Many envs set `__all__` for any ending, and report a time limit only per agent.
            cut = step.truncated_among(cut)
        return step.outcome(living, cut, over=True)

    def _readmit(self, step: Results) -> None:
        """Lets finished agents that have respawned act again."""
        for agent in self._finished & step.observations.keys():
            if step.terminated.get(agent) or step.truncated.get(agent):
                continue
            if agent in self._gone or agent in step.terminated:
                self._finished.remove(agent)
            elif not self._warned:  # some envs keep observing dead agents
                self._warned = True
                logger.warning(
                    f"The agent {agent!r} has finished but is still observed, so it gets no more actions. If "
                    "it has respawned, give it a terminated flag of False."
                )
        self._gone = self._finished & (self._gone | (self._finished - step.observations.keys()))

    def _listed_agents(self) -> list[Hashable]:
        """The agents in the env's own order, if it has one. RLlib makes `possible_agents` from a set."""
        if isinstance(listed := self._attribute("agent_ids"), list | tuple):
            return list(listed)
        return [] if self._attribute("_agent_ids") else list(self._attribute("possible_agents") or ())

    def _attribute(self, name: str) -> EnvValue:
        """Looks up an attribute on the env, then on the unwrapped env: Gymnasium's wrappers forward none."""
        found = getattr(self.env, name, None)
        return getattr(self.core, name, None) if found is None else found

    def _space(self, agent: Hashable, kind: str) -> spaces.Space:
        for group, members in (self.groups or {}).items():
            joint = _entry(as_gymnasium(getattr(self.wrapper, f"{kind}_space", None)), group)
            # The group's space comes first: old envs often keep a stale one of their own.
            if agent in members and isinstance(joint, spaces.Tuple) and len(joint) == len(members):
                return joint[list(members).index(agent)]
        outer = getattr(self.env, f"{kind}_space", None)
        if not hasattr(self.env, f"get_{kind}_space") and outer is not getattr(self.core, f"{kind}_space"):
            return _entry(as_gymnasium(outer), agent)  # the wrapper has replaced the space
        own = self._attribute(f"get_{kind}_space")(agent)
        if own is None:
            raise ConfigError(f"{type(self.env).__name__} has no {kind} space for the agent {agent!r}.")
        if isinstance(own, list):
            if not isinstance(agent, int) and (agent not in self._order or len(self._order) != len(own)):
                raise ConfigError(f"With a list of {kind} spaces, list the agents too, in `agent_ids`.")
            return as_gymnasium(own[agent if isinstance(agent, int) else self._order.index(agent)])
        # RLlib selects the agent's entry only from a Gymnasium Dict, not from old gym's.
        return own if isinstance(own, spaces.Space) else _entry(as_gymnasium(own), agent)


def _entry(space: spaces.Space, key: EnvValue) -> spaces.Space:
    return space[key] if isinstance(space, spaces.Dict) and key in space.spaces else space


def _without_common(observations: ByAgent) -> ByAgent:
    return {agent: value for agent, value in observations.items() if agent not in NOT_AGENTS}
