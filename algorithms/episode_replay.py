"""Replay whose capacity is given in episodes."""

import logging
import math

from marl.algorithms.replay import Replay
from marl.sampling.rollout import Stream

logger = logging.getLogger("marl")
SLACK = 0.1  # how far the capacity may be off, since changing it copies every row


class EpisodeReplay(Replay):
    """Holds about `episodes` times `episode_length` rows, or as many as fit in `megabytes`.

    It grows as it fills, and drops nothing for want of a length.
    """

    def __init__(self, episodes: int, megabytes: float, least: int = 1) -> None:
        super().__init__(least, megabytes, least)
        self.episode_length = math.inf
        self._episodes, self._warned = episodes, False

    def add(self, stream: Stream) -> None:
        rows = len(self) + len(stream["acted"])
        row_bytes = sum(column[:1].nbytes for name, column in stream.items() if name != "log_prob")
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
        held = self.contents()
        self._capacity, self._arrays, self._written = capacity, {}, 0
        if held:
            super().add(held)
