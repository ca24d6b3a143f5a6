"""Maps observation columns when `max_observed_rows` is raised. Existing columns keep their order."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from marl.envs.specs.groups import Group, Team
from marl.envs.specs.spaces import Layout, leaves_of, size_of

Agents = TypeVar("Agents", Team, Group)


def rows_of(agents: Team | Group) -> int | None:
    """The length to which a team's or group's Sequence observations are padded, or None if it has none."""
    layouts = [*(agent.observation for agent in agents.agents), agents.state]
    sources = (leaf.get("source", leaf) for layout in layouts for leaf in leaves_of(layout))
    return next((leaf["shape"][0] for leaf in sources if "row" in leaf), None)


def with_rows(agents: Agents, rows: int) -> Agents:
    """The same team or group, with its Sequences padded to `rows`."""
    members = [replace(agent, observation=_padded(agent.observation, rows)) for agent in agents.agents]
    return replace(agents, agents=members, state=_padded(agents.state, rows))


def added_columns(layout: Layout, rows: int) -> np.ndarray:
    """A mask of the layout's float columns that would not exist if Sequences were padded to only `rows`."""
    if "entries" in layout:
        return np.concatenate(
            [np.zeros(0, bool), *(added_columns(each, rows) for _, each in layout["entries"])]
        )
    if "row" in layout.get("source", ()):
        return np.tile(added_columns(layout["source"], rows), layout["frames"])
    if "row" in layout:
        is_new = np.arange(layout["shape"][0]) >= rows
        return (is_new[:, None] | np.append(added_columns(layout["row"], rows), False)).ravel()
    return np.zeros(size_of(layout), bool)


def _padded(layout: Layout, rows: int) -> Layout:
    if "entries" in layout:
        return {"entries": [[key, _padded(inner, rows)] for key, inner in layout["entries"]]}
    if "row" in layout.get("source", ()):
        source = _padded(layout["source"], rows)
        return layout | {"source": source, "shape": [*layout["shape"][:-2], *source["shape"]]}
    if "row" in layout:
        row = _padded(layout["row"], rows)
        return layout | {"row": row, "shape": [rows, size_of(row) + 1]}
    return layout
