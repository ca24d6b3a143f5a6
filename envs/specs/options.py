"""The settings that say how to read an env."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MAX_OBSERVED_ROWS = 32


@dataclass(frozen=True)
class EnvOptions:
    """Each is the setting of the same meaning in docs/settings.md."""

    groups: Mapping[str, Sequence[Any]] | None = None
    one_at_a_time: bool = False
    time_limit: int | None = None
    max_agents: int | None = None
    max_observed_rows: int = MAX_OBSERVED_ROWS
    frame_stack: int = 1
    image_size: Sequence[int] | None = None
    conv_grids: bool | None = False  # None: only where there is no uint8 image
