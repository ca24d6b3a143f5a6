"""Sequence replay: a ring of a stream's rows, in flat arrays."""

import logging

import numpy as np
import psutil

from marl.errors import ConfigError
from marl.sampling.rollout import Stream

logger = logging.getLogger("marl")


class Replay:
    """Holds `capacity` rows, or as many as fit in `megabytes`; fewer than `least` are refused."""

    def __init__(self, capacity: int, megabytes: float, least: int = 1) -> None:
        self._capacity, self._megabytes, self._least = capacity, megabytes, least
        self._arrays: Stream = {}
        self._written = self.row_bytes = 0

    def __len__(self) -> int:
        return min(self._written, self._capacity)

    def add(self, stream: Stream) -> None:
        stream = {name: rows for name, rows in stream.items() if name != "log_prob"}
        if not self._arrays:
            self._allocate(stream)
        stream = {name: rows[-self._capacity :] for name, rows in stream.items()}
        places = (self._written + np.arange(len(stream["acted"]))) % self._capacity
        for name, rows in stream.items():
            self._arrays[name][places] = rows
        self._written += len(places)

    def sample(self, count: int, length: int, rng: np.random.Generator) -> Stream:
        """`count` windows of `length` consecutive rows. None crosses from the newest row to the oldest."""
        starts = rng.integers(self._written - len(self), self._written - length + 1, count)
        return self._rows(starts[:, None] + np.arange(length))

    def contents(self) -> Stream:
        """Oldest first, as `add` takes them."""
        return self._rows(np.arange(self._written - len(self), self._written))

    def _rows(self, times: np.ndarray) -> Stream:
        places = times % self._capacity
        return {name: array.take(places, 0) for name, array in self._arrays.items()}

    def _allocate(self, stream: Stream) -> None:
        self.row_bytes = row_bytes = sum(rows[:1].nbytes for rows in stream.values())
        wanted, memory = self._capacity, psutil.virtual_memory().total
        self._capacity = min(wanted, int(self._megabytes * 2**20 // row_bytes))
        if self._capacity < self._least:
            raise ConfigError(
                f"replay_memory_mb={self._megabytes:g} cannot hold one sequence of {self._least} steps, at "
                f"{row_bytes:,} bytes a step."
            )
        if row_bytes * self._capacity > memory / 2:  # a checkpoint needs room for a copy
            raise ConfigError(
                f"Replay would take {row_bytes * self._capacity / 1e9:.1f} GB, more than half of this "
                f"machine's {memory / 1e9:.0f} GB. This would fit: replay_memory_mb={memory // 2**22}"
            )
        if self._capacity < wanted:
            logger.warning(
                f"Replay holds {self._capacity:,} env steps, not {wanted:,}: each takes {row_bytes:,} bytes, "
                f"and replay_memory_mb is {self._megabytes:g}."
            )
        self._arrays = {name: np.zeros((self._capacity, *a.shape[1:]), a.dtype) for name, a in stream.items()}
