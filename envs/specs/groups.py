"""`Team` and `Group`: an env's agents in fixed slots, and the groups of them that share a policy."""

import enum
import re
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np

from marl.envs.specs.actions import Actions
from marl.envs.specs.options import Grouping
from marl.envs.specs.spaces import NOTHING, Layout, bytes_of, is_grid, leaves_of, size_of
from marl.envs.specs.targets import Targets
from marl.errors import ConfigError

DEFAULT_GROUP = "default_policy"  # RLlib's name for a lone module, which get_module() assumes


def agent_name(id: Hashable) -> str:
    """An agent's id as text that is the same in every process."""
    if isinstance(id, tuple | list):  # YAML and JSON turn a tuple into a list
        return f"({', '.join(map(agent_name, id))})"
    if isinstance(id, frozenset):  # its order differs between processes
        return f"{{{', '.join(sorted(map(agent_name, id)))}}}"
    if isinstance(id, enum.Enum):  # a config file can only give its value
        return agent_name(id.value)
    return repr(id.item() if isinstance(id, np.generic) else id)


def is_nameless(id: Hashable) -> bool:
    """Whether an id's repr is just a memory address, which means nothing in another process."""
    return not isinstance(id, str) and " at 0x" in agent_name(id)


def agent_names(ids: Sequence[Hashable]) -> list[str]:
    """The `agent_name` of each id. A nameless id is named by its position, as `#0`."""
    return [f"#{slot}" if is_nameless(id) else agent_name(id) for slot, id in enumerate(ids)]


@dataclass(frozen=True)
class Agent:
    """One agent's name and spaces."""

    name: str
    observation: Layout
    actions: Actions
    # Where its masks were at the env's first reset: "observation", "info", "method", or "" with none.
    masks: str = field(default="", compare=False)
    # While `perception` is fine-tuned, the size of the frames that follow the images in its row of bytes.
    frame_bytes: int = field(default=0, compare=False)

    def to_json(self) -> dict[str, object]:
        """The JSON form, as stored in checkpoints and exported policies."""
        data = {"name": self.name, "observation": self.observation, "actions": self.actions.to_json()}
        return {**data, "masks": self.masks} if self.masks else {**data}


@dataclass(frozen=True)
class Group:
    """The agents that share a policy. Their arrays are padded to the largest among them."""

    name: str
    slots: list[int]  # indices on the team's agent axis
    agents: list[Agent]
    state: Layout  # NOTHING when the env has no global state
    targets: Targets = field(default_factory=dict)

    @cached_property
    def obs_size(self) -> int:
        """The size of the largest observation among its agents, in floats."""
        return max(size_of(agent.observation) for agent in self.agents)

    @cached_property
    def image_bytes(self) -> int:
        """The size of the largest image observation among its agents, in bytes."""
        return max(bytes_of(agent.observation) + agent.frame_bytes for agent in self.agents)

    @cached_property
    def action_width(self) -> int:
        """The length of the longest action row among its agents."""
        return max(agent.actions.width for agent in self.agents)

    @cached_property
    def choices(self) -> int:
        """The largest number of options in any discrete action entry; 0 if all are continuous."""
        return max(max(agent.actions.choices, default=0) for agent in self.agents)

    @cached_property
    def continuous(self) -> np.ndarray:
        """A mask `[N, K]` of the action entries that are continuous."""
        spans = [range(len(agent.actions.choices), agent.actions.width) for agent in self.agents]
        return np.array([[entry in span for entry in range(self.action_width)] for span in spans])

    @cached_property
    def is_discrete(self) -> bool:
        """Whether every action entry is discrete."""
        return not self.continuous.any()

    @cached_property
    def real_actions(self) -> np.ndarray:
        """A mask `[N, K, A]` of the options that are not padding. A padded entry has one legal option."""
        real = np.zeros((len(self.agents), self.action_width, self.choices), bool)
        real[..., :1] = True
        for slot, agent in enumerate(self.agents):
            for entry, count in enumerate(agent.actions.choices):
                real[slot, entry, :count] = True
        return real

    @cached_property
    def index(self) -> slice | list[int]:
        """An index that selects the group on the agent axis: a slice where possible, to avoid a copy."""
        span = range(self.slots[0], self.slots[0] + len(self.slots))
        return slice(span.start, span.stop) if self.slots == list(span) else self.slots

    def describe(self) -> str:
        """A one-line summary of the group's agents, observations and actions."""
        leaves = [leaf for agent in self.agents for leaf in leaves_of(agent.observation)]
        shown = [(leaf["image"], "image") for leaf in leaves if "image" in leaf]
        shown += [(leaf["shape"], "grid") for leaf in leaves if is_grid(leaf)]
        pictures = dict.fromkeys(f"{'x'.join(map(str, shape))} {kind}" for shape, kind in shown)
        frames = [leaf["frame"].get("image") or leaf["frame"]["shape"] for leaf in leaves if "frame" in leaf]
        pictures |= dict.fromkeys(f"features of a {'x'.join(map(str, shape))} image" for shape in frames)
        seen = [f"{self.obs_size} observed values", *pictures]
        actions = f"{self.choices} actions" if self.choices else "continuous actions"
        if self.choices and not self.is_discrete:
            actions += " and continuous ones"
        names = ", ".join(agent.name for agent in self.agents)
        return f"{self.name} = {names} ({', '.join([*seen, actions])})"


@dataclass(frozen=True)
class Team:
    """All the agents of an env, in the order of their slots."""

    agents: list[Agent]
    members: dict[str, list[int]]  # each group's slots
    state: Layout
    targets: Targets = field(default_factory=dict)

    @cached_property
    def state_sizes(self) -> tuple[int, int]:
        """The state's size in floats and in bytes."""
        return size_of(self.state), bytes_of(self.state)

    @cached_property
    def groups(self) -> list[Group]:
        """Its groups, in the order of `members`."""
        return [
            Group(name, slots, [self.agents[slot] for slot in slots], self.state, self.targets)
            for name, slots in self.members.items()
        ]

    @cached_property
    def everyone(self) -> Group:
        """All agents as one group, which has the padded sizes of the env's arrays."""
        return Group("", list(range(len(self.agents))), self.agents, self.state)

    @property
    def leaves(self) -> list[Layout]:
        """The leaf layouts of every agent's observation, and of the state."""
        layouts = [*(agent.observation for agent in self.agents), self.state]
        return [leaf for layout in layouts for leaf in leaves_of(layout)]

    @property
    def has_pictures(self) -> bool:
        """Whether any observation or state goes through a CNN."""
        return any("image" in leaf or is_grid(leaf) for leaf in self.leaves)

    def to_json(self) -> dict[str, Any]:
        """The JSON form, as stored in checkpoints."""
        agents = [agent.to_json() for agent in self.agents]
        return {"agents": agents, "members": self.members, "state": self.state, "targets": self.targets}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Team":
        """The inverse of `to_json`."""
        agents = [
            Agent(a["name"], a["observation"], Actions.from_json(a["actions"]), a.get("masks", ""))
            for a in data["agents"]
        ]
        return cls(agents, dict(data["members"]), data["state"], data["targets"])

    def describe(self) -> str:
        """A one-line summary of the team's groups, state and auxiliary targets."""
        parts = [group.describe() for group in self.groups]
        if self.state != NOTHING:
            parts.append(f"a state of {sum(self.state_sizes)} values")
        if self.targets:
            parts.append(f"auxiliary targets {', '.join(self.targets)}")
        return "; ".join(parts)

    def group(self, name: object) -> Group:
        """Looks up a group by the name that the user gave it."""
        for group in self.groups:
            if group.name == module_id(name):
                return group
        raise ConfigError(f"There is no group {name!r}. The groups are: {', '.join(self.members)}.")


def form_team(
    agents: list[Agent],
    groups: Grouping | None,
    state: Layout,
    targets: Targets | None = None,
    opposed: bool = False,
) -> Team:
    """Builds a Team with the given `groups`, plus one group for each agent that they leave out.

    Without `groups`, all agents form one group or, if they are `opposed`, one group per side.
    """
    slots = {agent.name: slot for slot, agent in enumerate(agents)}
    hint = f"The env's agents are: {', '.join(slots)}."
    if not agents or len(slots) < len(agents):
        raise ConfigError(f"An env needs agents with distinct ids, not {[agent.name for agent in agents]}.")
    if not groups:
        sides = _sides(list(slots)) if opposed else {DEFAULT_GROUP: list(slots.values())}
        return Team(agents, sides, state, targets or {})
    members: dict[str, list[int]] = {}
    ungrouped = dict(slots)
    for group, names in _expanded(groups, list(slots), hint).items():
        if not names:
            raise ConfigError(f"The group {group!r} is empty. {hint}")
        for name in names:
            if name not in slots:
                raise ConfigError(f"The group {group!r} names an unknown agent, {name}. {hint}")
            if name not in ungrouped:
                raise ConfigError(f"The agent {name} is in `groups` twice. {hint}")
            del ungrouped[name]
        members[module_id(group, members)] = [slots[name] for name in names]
    for name, slot in ungrouped.items():
        members[module_id(name, members)] = [slot]
    return Team(agents, members, state, targets or {})


def _sides(names: list[str]) -> dict[str, list[int]]:
    """Groups agents whose names differ only in a trailing number. If all of them do, each is its own side."""
    stems = [re.sub(r"[\W_]*\d*'?$", "", name, count=1) for name in names]
    found: dict[str, list[int]] = {}
    for slot, side in enumerate(stems if len(set(stems)) > 1 else names):
        found.setdefault(side, []).append(slot)
    sides: dict[str, list[int]] = {}
    for side, slots in found.items():
        sides[module_id(side, sides)] = slots
    return sides


def is_pattern(id: object) -> TypeGuard[str]:
    """Whether an entry of `groups` has a wildcard."""
    return isinstance(id, str) and any(character in id for character in "*?[")


def _expanded(groups: Grouping, names: list[str], hint: str) -> dict[str, list[str]]:
    """Expands patterns into agent names. A pattern skips agents that some group names explicitly."""
    named = {agent_name(id) for ids in groups.values() for id in ids}
    expanded: dict[str, list[str]] = {}
    for group, ids in groups.items():
        own = expanded[group] = []
        for id in ids:
            if agent_name(id) in names or not is_pattern(id):
                own.append(agent_name(id))
            elif matching := [name for name in names if fnmatchcase(name.strip("'"), id)]:
                own += [name for name in matching if name not in named and name not in own]
            else:
                raise ConfigError(f"The pattern {id!r} of the group {group!r} matches no agent. {hint}")
    return expanded


def module_id(name: object, taken: Container[str] = ()) -> str:
    """Turns `name` into an RLlib module id: no path characters, and not among those `taken`."""
    id = re.sub(r"[^\w-]+", "_", str(name)).strip("_") or "group"
    while id in taken:
        id += "_"
    return id
