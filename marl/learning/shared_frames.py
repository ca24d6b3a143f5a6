"""Storing each of a replay's stacked frames once.

A row's observations are cut into pieces, one for each frame. The replay holds references to those, and equal
pieces of recent rows are one object. So nothing is lost where episodes, fragments or agents' turns end.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from marl.envs.specs.groups import Group
from marl.envs.specs.preprocessing import parts_of

Columns = dict[str, np.ndarray]
DTYPES: dict[str, np.dtype] = {"obs": np.dtype(np.float32), "pixels": np.dtype(np.uint8)}
LEAST_BYTES = 512  # of a frame; sharing a smaller one saves less than it costs
OBJECT_BYTES = 48  # that Python adds to each piece
RECENT_BYTES = 2**24  # new rows are compared with at least this much of the latest pieces


class _Cuts(NamedTuple):
    """How one column's rows are divided."""

    shape: tuple[int, int]  # of a row
    pieces: list[slice]  # of its bytes
    unneeded: list[slice]  # features that the learner computes anew, which are stored as zeros
    new_bytes: int  # that a row usually adds


class SharedFrames:
    """Converts a group's rows to references and back. With no large stacked frames, it changes nothing."""

    def __init__(self, group: Group | None = None) -> None:
        self._cuts = {name: cuts for name in DTYPES if group and (cuts := _cuts_of(group, name))}
        self.held_bytes = sum(each.new_bytes for each in self._cuts.values())  # by one row's references
        self.whole_bytes = sum(each.pieces[-1].stop for each in self._cuts.values())  # once they are joined
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}
        self._recent_bytes = 0

    def packed(self, rows: Mapping[str, np.ndarray]) -> Columns:
        """The rows, with references `[R, pieces]` in place of whole columns or of their stored form."""
        found = _from_stored(rows)
        for name in DTYPES.keys() & found.keys():
            sizes = [span.stop - span.start for span in self._cuts[name].pieces] if name in self._cuts else []
            if (
                found[name].dtype == object and list(map(len, found[name][0])) != sizes
            ):  # it was cut otherwise
                found[name] = _joined(found, name, found["present"].shape[1])
        if self._recent_bytes > RECENT_BYTES:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        for name, cuts in self._cuts.items():
            if found[name].dtype != object:
                content = np.array(found[name], order="C").reshape(len(found[name]), -1).view(np.uint8)
                for span in cuts.unneeded:
                    content[:, span] = 0
                pieces = [self._shared(row[span].tobytes()) for row in content for span in cuts.pieces]
                found[name] = _objects(pieces).reshape(len(content), -1)
                self._recent_bytes += len(content) * cuts.new_bytes
        return found

    def unpacked(self, rows: Mapping[str, np.ndarray]) -> Columns:
        """Packed rows `[..., pieces]` as whole columns."""
        return {**rows, **{name: _joined(rows, name, cuts.shape[0]) for name, cuts in self._cuts.items()}}

    def _shared(self, piece: bytes) -> bytes:
        piece = self._older.get(piece, piece)
        return self._recent.setdefault(piece, piece)


def stored_form(name: str, references: np.ndarray) -> tuple[Columns, list[bytes]]:
    """A packed column as its `NAME.index` and `NAME.sizes`, and the pieces that make up `NAME.pieces`."""
    ids = np.fromiter(map(id, references.flat), np.uint64, references.size)
    _, first, index = np.unique(ids, return_index=True, return_inverse=True)
    order = np.argsort(first)  # so that the file does not depend on addresses
    pieces = references.ravel()[first[order]].tolist()
    index = np.argsort(order)[index].reshape(references.shape)
    return {f"{name}.index": index, f"{name}.sizes": np.array(list(map(len, pieces)), np.int64)}, pieces


def with_whole_columns(stored: Mapping[str, np.ndarray]) -> Columns:
    """A stored replay's columns, with any that are in pieces joined."""
    rows = _from_stored(stored)
    packed = [name for name, column in rows.items() if column.dtype == object]
    return rows | {name: _joined(rows, name, rows["present"].shape[1]) for name in packed}


def _from_stored(stored: Mapping[str, np.ndarray]) -> Columns:
    rows = dict(stored)
    for name in (name for name in DTYPES if f"{name}.index" in rows):
        content, edges = rows.pop(f"{name}.pieces"), [0, *np.cumsum(rows.pop(f"{name}.sizes"))]
        pieces = [content[start:stop].tobytes() for start, stop in itertools.pairwise(edges)]
        rows[name] = _objects(pieces)[rows.pop(f"{name}.index")]
    return rows


def _joined(rows: Mapping[str, np.ndarray], name: str, agents: int) -> np.ndarray:
    content = bytearray().join(rows[name].ravel().tolist())
    return np.frombuffer(content, DTYPES[name]).reshape(*rows[name].shape[:-1], agents, -1)


def _objects(pieces: list[bytes]) -> np.ndarray:
    return np.fromiter(pieces, object, len(pieces))


def _cuts_of(group: Group, name: str) -> _Cuts | None:
    unit, width = DTYPES[name].itemsize, group.obs_size if name == "obs" else group.image_bytes
    edges, unneeded, saved = {0, unit * width * len(group.agents)}, [], 0
    for member, agent in enumerate(group.agents):
        for part in parts_of(agent):
            span = part.span if part.column == name else part.kept if name == "pixels" else None
            if span is None:
                continue
            start, stop = (unit * (member * width + each) for each in (span.start, span.stop))
            frame = (stop - start) // part.leaf.get("frames", 1)
            if part.kept and name == "obs":
                edges, saved = edges | {start, stop}, saved + stop - start
                unneeded.append(slice(start, stop))
            elif LEAST_BYTES <= frame < stop - start:
                edges, saved = edges | set(range(start, stop + 1, frame)), saved + stop - start - frame
    if saved < LEAST_BYTES:
        return None
    pieces = [slice(*pair) for pair in itertools.pairwise(sorted(edges))]
    return _Cuts(
        (len(group.agents), width), pieces, unneeded, max(edges) - saved + OBJECT_BYTES * len(pieces)
    )
