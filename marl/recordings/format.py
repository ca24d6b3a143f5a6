"""The recording format: a JSON header, and Arrow IPC streams with a record batch for each episode.

pyarrow is imported inside functions, since most runs do without it.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.frames import entry_key
from marl.envs.specs.groups import Team, form_team
from marl.envs.specs.spaces import Layout
from marl.errors import ConfigError
from marl.version import __version__

FORMAT = 1
HEADER, SUFFIX = "recording.json", ".arrows"
MODELS_KEY = b"vision_models"  # in a stream's metadata
END_BYTES = 8  # of Arrow's end-of-stream marker
LARGEST_BOUND = float(np.finfo(np.float32).max)  # JSON has no infinity
Columns = dict[str, np.ndarray]  # of one episode: a row for each step, and one for its last observation
Bounds = dict[str, list[float]]  # by an entry's dotted key: the lowest and highest value of its Box


@dataclass(frozen=True)
class Header:
    """`recording.json`: the team as the env gives it, before any resizing, `perception` or stacking."""

    team: Team
    bounds: Sequence[Bounds] = field(default=(), compare=False)  # by slot, for `perception`

    @classmethod
    def of(cls, team: Team, observed: Sequence[spaces.Space], is_regrouped: bool = False) -> "Header":
        """The header of an env's team. A run's own `groups` are left out, since the next run has its own."""
        pairs = zip(team.agents, observed, strict=True)
        bounds = [dict(_bounds(agent.observation, space)) for agent, space in pairs]
        return cls(form_team(team.agents, None, team.state, team.targets) if is_regrouped else team, bounds)

    @classmethod
    def read(cls, folder: Path) -> "Header":
        """A recording's header. Refuses one that is damaged or from a newer marl."""
        try:
            stored = json.loads((folder / HEADER).read_bytes())
            if stored["format"] > FORMAT:
                raise ConfigError(
                    f"{folder} has format {stored['format']}, from a newer marl; this one reads up to "
                    f"{FORMAT}. Upgrade marl."
                )
            return cls(Team.from_json(stored["team"]), stored["bounds"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{folder / HEADER} is missing or damaged: {error!r}.") from None

    def to_text(self) -> str:
        """The content of `recording.json`."""
        known = {"team": self.team.to_json(), "bounds": self.bounds}
        return json.dumps({"format": FORMAT, "marl": __version__, **known}, indent=1)

    def grouped(self, groups: Mapping[str, Any] | None) -> "Header":
        """The same with a run's `groups`, if it has any."""
        team = self.team
        return (
            replace(self, team=form_team(team.agents, groups, team.state, team.targets)) if groups else self
        )

    def observation_spaces(self) -> list[Any]:
        """As much of each agent's space as `perception` reads: its nesting, and its bounds."""

        def space(layout: Layout, bounds: Bounds, path: str = "") -> Any:
            if "entries" in layout:
                return {key: space(inner, bounds, entry_key(path, key)) for key, inner in layout["entries"]}
            low, high = bounds.get(path, (-np.inf, np.inf))
            return spaces.Box(np.float32(low), np.float32(high), (1,))

        known = self.bounds or [{}] * len(self.team.agents)
        return [space(agent.observation, own) for agent, own in zip(self.team.agents, known, strict=True)]


def team_difference(recorded: Team, team: Team, with_state: bool = True) -> str:
    """The first way in which a recorded team's agents or spaces differ from this one's, or else empty."""
    then, now = ([agent.name for agent in each.agents] for each in (recorded, team))
    if then != now:
        return f"Its agents are {', '.join(then)}, not {', '.join(now)}."
    parts: list[tuple[str, object, object]] = []
    for old, new in zip(recorded.agents, team.agents, strict=True):
        parts.append((f"The observation of {old.name}", old.observation, new.observation))
        parts.append((f"The action space of {old.name}", old.actions.to_json(), new.actions.to_json()))
    parts += [("The global state", recorded.state, team.state)] * with_state
    for what, *sides in parts:
        old_text, new_text = map(json.dumps, sides)
        if old_text != new_text:
            return f"{what} differs.\n  Recorded: {old_text[:300]}\n  Now:      {new_text[:300]}"
    return ""


def blank_columns(team: Team, rows: int) -> Columns:
    """Every column of an episode, in its stored shape and type, with nobody present."""
    shape, everyone = (rows, len(team.agents)), team.everyone
    targets = sum(each["size"] for each in team.targets.values())
    return {
        "step": np.zeros(rows, np.int64),
        **vars(ObsBatch.empty(team, rows)),
        "action": np.zeros((*shape, everyone.action_width), np.int64 if everyone.is_discrete else np.float32),
        "reward": np.zeros(shape, np.float32),
        **{name: np.zeros(rows, bool) for name in ("one_reward", "terminated", "truncated")},
        "targets": np.full((*shape, targets), np.nan, np.float32),
    }


class Codec:
    """Converts a team's episodes to and from Arrow. A column with no values is left out."""

    def __init__(self, team: Team) -> None:
        import pyarrow as pa

        self._blank, fields = blank_columns(team, 0), []
        self._shapes = {name: each.shape[1:] for name, each in self._blank.items() if all(each.shape[1:])}
        for name, shape in self._shapes.items():
            kind = pa.from_numpy_dtype(self._blank[name].dtype)
            kind = pa.list_(kind, math.prod(shape)) if shape else kind
            fields.append(pa.field(name, kind, metadata={"shape": json.dumps(shape)}))
        self.schema = pa.schema(fields)
        self._options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        self._schema_bytes = self.schema.serialize().size

    def opening(self, models: Sequence[Mapping[str, object]]) -> bytes:
        """What a stream begins with. `models` are the env's own vision models."""
        return self.schema.with_metadata({MODELS_KEY: json.dumps(list(models))}).serialize().to_pybytes()

    def encode(self, episode: Columns) -> bytes:
        """The compressed message that adds an episode to a stream."""
        import pyarrow as pa

        arrays = []
        for name, shape in self._shapes.items():
            flat = pa.array(episode[name].reshape(-1))
            arrays.append(pa.FixedSizeListArray.from_arrays(flat, math.prod(shape)) if shape else flat)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.schema, options=self._options) as stream:
            stream.write_batch(pa.record_batch(arrays, schema=self.schema))
        return bytes(memoryview(sink.getvalue())[self._schema_bytes : -END_BYTES])

    def decode(self, batch: Any) -> Columns:
        """The episode in a record batch."""
        batch.validate()
        episode, rows = {}, batch.num_rows
        for name, blank in self._blank.items():
            if name not in self._shapes:
                episode[name] = np.zeros((rows, *blank.shape[1:]), blank.dtype)
                continue
            flat = batch[name].flatten() if self._shapes[name] else batch[name]
            if flat.null_count:
                raise ValueError(f"the column {name} holds nulls")
            episode[name] = flat.to_numpy(zero_copy_only=False).reshape(rows, *blank.shape[1:])
        return episode


def _bounds(layout: Layout, space: Any, path: str = "") -> Iterator[tuple[str, list[float]]]:
    for key, inner in layout.get("entries", ()):
        yield from _bounds(inner, space[key], entry_key(path, key))
    if "shape" in layout and isinstance(space, spaces.Box | spaces.MultiBinary) and all(space.shape):
        low, high = (space.low.min(), space.high.max()) if isinstance(space, spaces.Box) else (0, 1)
        yield path, np.clip([float(low), float(high)], -LARGEST_BOUND, LARGEST_BOUND).tolist()
