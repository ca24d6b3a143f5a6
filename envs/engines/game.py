"""`Game`: one process of a game engine, whose arenas step together and restart themselves."""

import os
import socket
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self

from gymnasium import spaces
from pydantic import BeforeValidator, Field, model_validator

from marl.devices.context import context
from marl.envs.adapters.results import ByAgent
from marl.envs.specs.spaces import EnvValue
from marl.errors import ConfigError
from marl.schema import values as kinds
from marl.schema.section import Section, setting

BUILD_START_S, EDITOR_START_S = 30.0, 600.0
NO_BUILDS = (".godot", ".pck", ".exe")  # a project, a build's data, and a build for Windows
Parameters = Mapping[str, Any]  # a curriculum stage's options
Word = Annotated[str, BeforeValidator(lambda word: str(word) if type(word) in (int, float) else word)]


class GameOptions(Section):
    """The keys of `env_config` that every engine has."""

    binary: Annotated[str, BeforeValidator(lambda path: path and str(path)), Field(min_length=1)] | None = (
        setting(None, "The exported game. Without one, marl waits for you to press Play in the editor.")
    )
    args: list[Word] = setting([], "More arguments for the game. They may use `{gpu}`.")
    agents_per_arena: kinds.PositiveCount | None = setting(
        None, "How many agents in a row share an [arena](#arenas). Default: by their names."
    )
    graphics: bool | None = setting(
        None, "Whether the game renders. Default: only if its agents observe images."
    )
    relaunch: bool = setting(
        True, "Launches the game again to [start all arenas anew](#episodes). Otherwise it is sent a reset."
    )
    start_timeout_s: kinds.PositiveAmount | None = setting(
        None,
        f"How long the game has to connect. Default: {BUILD_START_S:g}, or {EDITOR_START_S:g} in the editor.",
    )
    port: Annotated[kinds.PositiveCount, Field(lt=2**16)] | None = setting(
        None, "The port that the editor connects to. Default: the plugin's own."
    )

    @model_validator(mode="after")
    def _build_or_editor(self) -> Self:
        if self.binary and (os.path.isdir(self.binary) or self.binary.endswith(NO_BUILDS)):
            raise ValueError(
                f"{self.binary} is no Linux program; export the game for Linux, and name that file"
            )
        if self.binary and self.port:
            raise ValueError("`port` is for the editor; each launch of `binary` gets a free port of its own")
        if not self.binary and (
            given := [key for key in self.launch_keys() if getattr(self, key) not in (None, [])]
        ):
            raise ValueError(f"`{given[0]}` is passed to a build, so it needs `binary`")
        return self

    @classmethod
    def launch_keys(cls) -> list[str]:
        """The keys that only a launch can honour."""
        return ["args", "graphics"]

    @property
    def patience_s(self) -> float:
        """`start_timeout_s`, or its default."""
        return self.start_timeout_s or (BUILD_START_S if self.binary else EDITOR_START_S)


class Ending(NamedTuple):
    """How one agent's episode ended."""

    is_truncated: bool
    observation: EnvValue = None  # its last, if the engine sends that


@dataclass(slots=True)
class Tick:
    """What one message from a game says of one arena, by agent. Endings come before requests."""

    ended: dict[Hashable, Ending] = field(default_factory=dict)
    asking: dict[Hashable, EnvValue] = field(default_factory=dict)  # the observations that need an action
    rewards: dict[Hashable, float] = field(default_factory=dict)  # of the episode that was under way
    infos: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    is_void: bool = False  # the ending may come from marl's reset, and not from play


class Game(ABC):
    """A running game. The constructor launches it, and finds out what its arenas hold.

    Attributes:
        num_arenas: The number of arenas. All have the same agents.
        spaces: Each agent's observation space and action space, by its name within an arena.
        groups: The agents' names, by the game's name for their policy.
        revives: Whether an agent that asks for an action after its ending is back in the episode.
        warnings: What the user should know about its arenas.
    """

    num_arenas: int
    spaces: dict[Hashable, tuple[spaces.Dict, spaces.Space]]
    groups: dict[str, list[Hashable]]
    revives: bool
    warnings: list[str]

    @abstractmethod
    def check_parameters(self, parameters: Parameters) -> None:
        """Raises ConfigError unless the game can be given these options of a curriculum."""

    @abstractmethod
    def restart(self, seed: int | None, parameters: Parameters) -> Mapping[int, Tick]:
        """Begins new episodes in all arenas, and returns the game's first message, by arena.

        With no `seed`, which only a game that has not been played may get, that of its launch stays.
        """

    @abstractmethod
    def step(self, actions: Mapping[int, ByAgent]) -> Mapping[int, Tick]:
        """Answers the last message, by arena, and returns the next. An agent with no action does nothing."""

    @abstractmethod
    def close(self) -> None:
        """Ends the game."""

    def _name_agents(self, policies: Sequence[str], total: int, options: GameOptions) -> list[Hashable]:
        """Sets the attributes that follow from one arena's policy names, and returns its agents' names."""
        self.num_arenas, self.groups = total // len(policies), {}
        names: list[Hashable] = []
        for policy in policies:
            members = self.groups.setdefault(policy, [])
            names.append(f"{policy}_{len(members)}")
            members.append(names[-1])
        here, count = context(), self.num_arenas
        if not options.binary and here.num_envs > count:
            raise ConfigError(
                f"The editor's game has {count} arenas, so num_envs_per_env_runner cannot be "
                f"{here.num_envs}. Lower it, or export the game and set env_config.binary."
            )
        self.warnings = []
        if count > 1 and not options.agents_per_arena:
            self.warnings.append(
                f"The game's {total} agents are taken as {count} arenas of {', '.join(map(str, names))}. "
                "If other agents share an arena, set env_config.agents_per_arena."
            )
        if spare := -here.num_envs % count:
            self.warnings.append(
                f"{spare} of a game's {count} arenas run unused. Set num_envs_per_env_runner to {count}, "
                "or to a multiple of it."
            )
        return names


def arena_size(units: Sequence[Sequence[str]], agents_per_arena: int | None) -> int:
    """How many consecutive `units` make an arena. A unit has the policy names of agents that stay together.

    By default it is the fewest whose names then repeat to the end.
    """
    repeating = [
        size
        for size in range(1, len(units) + 1)
        if not len(units) % size and list(units[:size]) * (len(units) // size) == list(units)
    ]
    by_agents = {sum(map(len, units[:size])): size for size in repeating}
    if agents_per_arena and agents_per_arena not in by_agents:
        counts = Counter(name for unit in units for name in unit)
        raise ConfigError(
            f"env_config.agents_per_arena is {agents_per_arena}, but the game's agents "
            f"({', '.join(f'{count} of {name}' for name, count in counts.items())}) form equal arenas only "
            f"in rows of {', '.join(map(str, by_agents))}."
        )
    return by_agents[agents_per_arena] if agents_per_arena else repeating[0]


def claim_editor(port: int) -> socket.socket:
    """A machine-wide lock on the editor's one game, until it is closed. Refuses a second env at once."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0marl-editor-{port}")
    except OSError:
        lock.close()
        raise ConfigError(
            f"Another env has the editor's game on port {port}. It serves one runner, and no separate "
            "evaluation envs. Set num_env_runners=0 and remove evaluation_interval, or export the game and "
            "set env_config.binary."
        ) from None
    return lock
