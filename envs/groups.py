"""A team: its agents in fixed slots, and the groups that share a policy."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from marl.envs.spaces import Actions, Layout, size_of
from marl.errors import ConfigError

DEFAULT_GROUP = "default_policy"  # RLlib's name for a lone module, which get_module() assumes


def agent_name(id: Hashable) -> str:
    """An agent's id as text that is the same in every process."""
    if isinstance(id, tuple | list):  # YAML and JSON turn a tuple into a list
        return f"({', '.join(map(agent_name, id))})"
    return repr(id.item() if isinstance(id, np.generic) else id)


@dataclass(frozen=True)
class Agent:
    name: str
    observation: Layout
    actions: Actions


@dataclass(frozen=True)
class Group:
    name: str
    slots: list[int]  # places on the team's agent axis
    agents: list[Agent]
    state_size: int  # 0 when the env has no global state

    @cached_property
    def obs_size(self) -> int:
        return max(size_of(agent.observation) for agent in self.agents)

    @cached_property
    def action_width(self) -> int:
        return max(agent.actions.width for agent in self.agents)

    @cached_property
    def choices(self) -> int:
        """The most options that any one choice has; 0 for continuous actions."""
        return max(max(agent.actions.choices, default=0) for agent in self.agents)

    @cached_property
    def index(self) -> slice | list[int]:
        """Selects the group on the agent axis, without a copy where it can."""
        span = range(self.slots[0], self.slots[0] + len(self.slots))
        return slice(span.start, span.stop) if self.slots == list(span) else self.slots


@dataclass(frozen=True)
class Team:
    agents: list[Agent]
    members: dict[str, list[int]]  # each group's slots
    state_size: int

    @cached_property
    def groups(self) -> list[Group]:
        return [
            Group(name, slots, [self.agents[slot] for slot in slots], self.state_size)
            for name, slots in self.members.items()
        ]

    @cached_property
    def everyone(self) -> Group:
        """Has the padded sizes of the env's arrays."""
        return Group("", list(range(len(self.agents))), self.agents, self.state_size)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Team":
        agents = [Agent(a["name"], a["observation"], Actions(**a["actions"])) for a in data["agents"]]
        return cls(agents, dict(data["members"]), data["state_size"])

    def describe(self) -> str:
        parts = []
        for group in self.groups:
            names = ", ".join(agent.name for agent in group.agents)
            actions = f"{group.choices} actions" if group.choices else "continuous actions"
            parts.append(f"{group.name} = {names} ({group.obs_size} observed values, {actions})")
        return "; ".join(parts) + (f"; a state of {self.state_size} values" if self.state_size else "")


def form_team(agents: list[Agent], groups: Mapping[str, Sequence[Any]] | None, state_size: int) -> Team:
    """With no `groups`, all agents form one. An agent that `groups` leaves out gets a group of its own."""
    slots = {agent.name: slot for slot, agent in enumerate(agents)}
    real = f"The env's agents are: {', '.join(slots)}."
    if not agents or len(slots) < len(agents):
        raise ConfigError(f"An env needs agents with distinct ids, not {[agent.name for agent in agents]}.")
    if not groups:
        members = {DEFAULT_GROUP: list(slots.values())}
    else:
        members, taken = {}, set()
        for group, ids in groups.items():
            if not ids:
                raise ConfigError(f"The group {group!r} is empty. {real}")
            for name in map(agent_name, ids):
                if name not in slots:
                    raise ConfigError(f"The group {group!r} names an unknown agent, {name}. {real}")
                if name in taken:
                    raise ConfigError(f"The agent {name} is in `groups` twice. {real}")
                taken.add(name)
            members[_module_id(group, members)] = [slots[agent_name(id)] for id in ids]
        for name, slot in slots.items():
            if name not in taken:
                members[_module_id(name, members)] = [slot]
    team = Team(agents, members, state_size)
    for formed in team.groups:
        if len({agent.actions.continuous for agent in formed.agents}) > 1:
            raise ConfigError(
                f"The group {formed.name!r} mixes discrete and continuous actions. Part them with `groups`."
            )
    return team


def _module_id(name: object, taken: Mapping[str, Any]) -> str:
    """RLlib's module ids may not hold path characters."""
    id = re.sub(r"[^\w-]+", "_", str(name)).strip("_") or "group"
    while id in taken:
        id += "_"
    return id
