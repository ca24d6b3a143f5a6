"""Sequence replay: a ring of a stream's rows, in flat arrays."""

import numpy as np
import psutil

from marl.errors import ConfigError
from marl.rllib.rollout import Stream


class Replay:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._arrays: Stream = {}
        self._written = 0

    def __len__(self) -> int:
        return min(self._written, self._capacity)

    def add(self, stream: Stream) -> None:
        stream = {name: rows[-self._capacity :] for name, rows in stream.items() if name != "log_prob"}
        if not self._arrays:
            self._allocate(stream)
        places = (self._written + np.arange(len(stream["acted"]))) % self._capacity
        for name, rows in stream.items():
            self._arrays[name][places] = rows
        self._written += len(places)

    def sample(self, count: int, length: int, random: np.random.Generator) -> Stream:
        """`count` windows of `length` consecutive rows. None crosses from the newest row to the oldest."""
        starts = random.integers(self._written - len(self), self._written - length + 1, count)
        return self._rows(starts[:, None] + np.arange(length))

    def contents(self) -> Stream:
        """Oldest first, as `add` takes them."""
        return self._rows(np.arange(self._written - len(self), self._written))

    def _rows(self, times: np.ndarray) -> Stream:
        places = times % self._capacity
        return {name: array.take(places, 0) for name, array in self._arrays.items()}

    def _allocate(self, stream: Stream) -> None:
        row_bytes, memory = sum(rows[:1].nbytes for rows in stream.values()), psutil.virtual_memory().total
        if row_bytes * self._capacity > memory / 2:  # a checkpoint needs room for a copy
            raise ConfigError(
                f"replay_capacity={self._capacity} needs "
                f"{row_bytes * self._capacity / 1e9:.1f} GB, more than "
                f"half of this machine's {memory / 1e9:.0f} GB. This would fit: "
                f"replay_capacity={memory // 4 // row_bytes}"
            )
        self._arrays = {name: np.zeros((self._capacity, *a.shape[1:]), a.dtype) for name, a in stream.items()}
