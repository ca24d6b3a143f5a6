"""Sequence replay: a ring of a stream's rows, in flat arrays."""

import itertools
import logging
import math
import weakref
from collections.abc import Sequence
from typing import cast

import numpy as np

from marl.algorithms.replay_snapshot import ColumnSnapshot, PiecesSnapshot
from marl.config.algorithm_settings import ReplaySettings
from marl.config.migrations import upgrade_rows
from marl.devices.cgroups import usable_memory
from marl.envs.specs.groups import Group
from marl.envs.specs.spaces import bytes_of, size_of
from marl.errors import ConfigError
from marl.learning.shared_frames import SharedFrames, stored_form
from marl.sampling.batch import Batch, columns, map_columns

logger = logging.getLogger("marl")
SLACK = 0.1  # how far a capacity in episodes may be off, since changing it copies every row


class Replay:
    """A ring of `capacity` rows, or as many as fit in `megabytes`. Room for fewer than `least` is an error.

    Its `skip` column leads from the end of an env's fragment to that env's next one, so windows span them.
    Given the rows' `group`, it stores each of their stacked frames once.
    """

    def __init__(self, capacity: int, megabytes: float, least: int = 1, group: Group | None = None) -> None:
        self._capacity, self._megabytes, self._least = capacity, megabytes, least
        self._frames = SharedFrames(group)
        self._arrays: Batch[np.ndarray] = {}
        self._written = 0
        self.row_bytes = 0  # of a sampled row
        self._open_seams: dict[int, int] = {}  # the time of each fragment's last row, until its next arrives
        self._snapshots = weakref.WeakSet[ColumnSnapshot]()

    def __len__(self) -> int:
        return min(self._written, self._capacity)

    def add(self, stream: Batch[np.ndarray]) -> None:
        """Appends a stream's rows, over the oldest ones once it is full."""
        stream = self._packed(stream)
        if not self._arrays:
            self._allocate(stream)
        places = (self._written + np.arange(min(len(stream["acted"]), self._capacity))) % self._capacity
        for snapshot in list(self._snapshots):
            snapshot.save_before(self._written + len(places) - self._capacity)
        for name, rows in _stored(stream).items():
            columns(self._arrays)[name][places] = rows[-self._capacity :]
        self._written += len(places)
        if "seam" in stream:
            self._join(stream["seam"][-self._capacity :], stream["fresh"][-self._capacity :])

    def sample(self, count: int, length: int, rng: np.random.Generator) -> Batch[np.ndarray]:
        """`count` windows of `length` rows that follow one another. None crosses to the oldest row."""
        times = np.empty((length, count), int)
        times[0] = rng.integers(self._written - len(self), self._written - length + 1, count)
        for before, after in itertools.pairwise(times):
            # The newest row never acted, so it serves as padding.
            np.minimum(
                before + 1 + self._arrays["skip"][before % self._capacity], self._written - 1, out=after
            )
        rows = cast("Batch[np.ndarray]", self._frames.unpacked(columns(self._rows(times.T))))
        if "fresh" in rows:
            rows["fresh"][:, 1:] &= rows["skip"][:, :-1] == 0
        return rows

    def contents(self) -> Batch[np.ndarray]:
        """All the rows, oldest first, as `add` takes them. Stacked frames are in their stored form."""
        found = columns(self._all_rows())
        for name in [name for name, column in found.items() if column.dtype == object]:
            arrays, pieces = stored_form(name, found.pop(name))
            found |= arrays | {f"{name}.pieces": np.frombuffer(b"".join(pieces), np.uint8)}
        return cast("Batch[np.ndarray]", found)

    def snapshot(self) -> dict[str, ColumnSnapshot | PiecesSnapshot]:
        """The columns of `contents`, to be read later and with no copy of the whole."""
        start, stop = self._written - len(self), self._written
        found: dict[str, ColumnSnapshot | PiecesSnapshot] = {}
        for name, ring in columns(self._arrays).items():
            if ring.dtype == object:
                arrays, pieces = stored_form(name, ring.take(np.arange(start, stop) % self._capacity, 0))
                found |= {key: ColumnSnapshot(array, 0, len(array)) for key, array in arrays.items()}
                found[f"{name}.pieces"] = PiecesSnapshot(pieces)
                continue
            found[name] = column = ColumnSnapshot(ring, start, stop)
            self._snapshots.add(column)
            if name == "skip":  # later rows change it
                column.save_before(stop)
        return found

    def _packed(self, stream: Batch[np.ndarray]) -> Batch[np.ndarray]:
        return cast("Batch[np.ndarray]", self._frames.packed(columns(stream)))

    def _all_rows(self) -> Batch[np.ndarray]:
        return self._rows(np.arange(self._written - len(self), self._written))

    def _held_bytes(self, packed: Batch[np.ndarray]) -> int:
        """The memory that one such row takes."""
        return sum(rows[:1].nbytes for rows in _stored(packed).values()) + self._frames.held_bytes

    def _join(self, seams: np.ndarray, fresh: np.ndarray) -> None:
        """Links the newest rows to the earlier fragments that they continue."""
        oldest, first = self._written - len(self), self._written - len(seams)
        for row in np.flatnonzero(seams).tolist():
            if seams[row] > 0 and not fresh[row]:
                self._open_seams[int(seams[row])] = first + row
            elif (repeated := self._open_seams.pop(-int(seams[row]), oldest)) > oldest:
                self._arrays["skip"][(repeated - 1) % self._capacity] = first + row - repeated
        # An episode that ended with its fragment never goes on.
        self._open_seams = {k: time for k, time in self._open_seams.items() if time > first - 4 * len(seams)}

    def _rows(self, times: np.ndarray) -> Batch[np.ndarray]:
        places = times % self._capacity
        return map_columns(lambda array: array.take(places, 0), self._arrays)

    def _allocate(self, stream: Batch[np.ndarray]) -> None:
        row_bytes = self._held_bytes(stream)
        self.row_bytes = row_bytes - self._frames.held_bytes + self._frames.whole_bytes
        self.row_bytes -= sum(rows[:1].nbytes for rows in columns(stream).values() if rows.dtype == object)
        wanted = self._capacity
        self._capacity = min(wanted, int(self._megabytes * 2**20 // row_bytes))
        if self._capacity < self._least:
            raise ConfigError(
                f"replay_memory_mb={self._megabytes:g} cannot hold one sequence of {self._least} steps, at "
                f"{row_bytes:,} bytes a step."
            )
        _check_fits(row_bytes * self._capacity)
        if self._capacity < wanted:
            logger.warning(
                f"Replay holds {self._capacity:,} env steps, not {wanted:,}: each takes {row_bytes:,} bytes, "
                f"and replay_memory_mb is {self._megabytes:g}."
            )
        for name, rows in _stored(stream).items():
            columns(self._arrays)[name] = np.zeros((self._capacity, *rows.shape[1:]), rows.dtype)


class EpisodeReplay(Replay):
    """A replay of about `episodes` times `episode_length` rows, or as many as fit in `megabytes`.

    It grows as it fills. Until an episode has ended and the length is known, only memory limits it.
    """

    def __init__(self, episodes: int, megabytes: float, least: int = 1, group: Group | None = None) -> None:
        super().__init__(least, megabytes, least, group)
        self.episode_length = math.inf
        self._episodes, self._warned = episodes, False

    def add(self, stream: Batch[np.ndarray]) -> None:
        stream = self._packed(stream)
        rows, row_bytes = len(self) + len(stream["acted"]), self._held_bytes(stream)
        wanted, fitting = self._episodes * self.episode_length, self._megabytes * 2**20 // row_bytes
        most = int(max(min(wanted, fitting), self._least))
        must_grow = rows > self._capacity and (most > (1 + SLACK) * self._capacity or not self._arrays)
        if must_grow or most < (1 - SLACK) * self._capacity:
            self._resize(min(most, max(2 * rows, self._least)))
        if rows > self._capacity and wanted > fitting and not self._warned:
            self._warned = True
            logger.warning(
                f"Replay holds {self._capacity:,} env steps, less than {self._episodes:,} episodes: each "
                f"step takes {row_bytes:,} bytes, and replay_memory_mb is {self._megabytes:g}."
            )
        super().add(stream)

    def _resize(self, capacity: int) -> None:
        held = self._all_rows()
        self._capacity, self._arrays, self._written, self._open_seams = capacity, {}, 0, {}
        self._snapshots.clear()  # their arrays no longer change
        if held:
            super().add(held)


def check_memory(settings: ReplaySettings, row_bytes: Sequence[int], copies: int = 1) -> None:
    """Raises if `copies` of every group's replay would take over half of the machine's memory."""
    most = settings.replay_memory_mb * 2**20
    taken = copies * sum(min(settings.replay_capacity * size, most) for size in row_bytes)
    _check_fits(taken, copies * len(row_bytes))


def _check_fits(taken: float, count: int = 1) -> None:
    if taken > (memory := usable_memory()) / 2:  # resuming needs room for a copy
        raise ConfigError(
            f"Replay would take {taken / 1e9:.1f} GB{f' ({count} groups and learners)' * (count > 1)}, more "
            f"than half of this machine's {memory / 1e9:.0f} GB. This would fit: "
            f"replay_memory_mb={memory // 2**22 // count}"
        )


def least_row_bytes(group: Group, memory_size: int) -> int:
    """The bytes in one of a group's rows, not counting its few flags and rewards."""
    own = 4 * (group.obs_size + memory_size + group.action_width) + group.image_bytes
    frames = SharedFrames(group)
    return (
        len(group.agents) * own
        - frames.whole_bytes
        + frames.held_bytes
        + 4 * size_of(group.state)
        + bytes_of(group.state)
    )


def _stored(stream: Batch[np.ndarray]) -> dict[str, np.ndarray]:
    """The columns that replay keeps."""
    kept = {name: rows for name, rows in upgrade_rows(stream).items() if name not in ("log_prob", "seam")}
    return {"skip": np.zeros(len(stream["acted"]), np.int32)} | kept
