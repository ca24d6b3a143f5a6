"""The settings that control how an env's agents, observations and episodes are interpreted."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

MAX_OBSERVED_ROWS = 32
Grouping = Mapping[str, Sequence[Hashable]]  # each group's agents, as ids or patterns


@dataclass(frozen=True)
class EnvOptions:
    """The settings for interpreting an env. docs/settings.md describes the setting behind each field."""

    groups: Grouping | None = None
    one_at_a_time: bool = False
    time_limit: int | None = None
    max_agents: int | None = None
    max_observed_rows: int = MAX_OBSERVED_ROWS
    observed_state: str | None = None
    mixes: bool = False  # whether the algorithm has a mixer
    frame_stack: int = 1
    image_size: Sequence[int] | None = None
    conv_grids: bool | None = False  # None: only where there is no uint8 image
    self_play: bool = False
    reset_options: Mapping[str, object] | None = None  # from the curriculum, for the first resets
    stages: Sequence[Mapping[str, object]] = ()  # every curriculum stage's options, if they are to be checked
