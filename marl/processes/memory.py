"""Measures and limits the memory of a process and its children."""

import ctypes
import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from marl.processes.process_tree import ProcessTree

MB = 2**20
GROWTH = 1.25  # a runner that has grown by less than this is not to blame for a full node
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's mallopt parameters


def keep_freed_memory() -> None:
    """Makes malloc keep up to 256 MB of freed memory, so that each update's tensors cause no page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 256 * MB)
    libc.mallopt(M_MMAP_THRESHOLD, 32 * MB)


class MemoryWatch:
    """Detects that a runner uses too much memory, and describes that in `excess`.

    Too much means more than `limit_mb` or, with no limit, that the runner has grown and `node_is_full()`.
    """

    def __init__(self, tree: ProcessTree, limit_mb: float | None, node_is_full: Callable[[], bool]) -> None:
        self._tree, self._limit_mb, self._node_is_full = tree, limit_mb, node_is_full
        self._settled_mb: float | None = None
        self._next_check = 0.0
        self.excess = ""

    def megabytes(self) -> float:
        """The private memory of the process and its children, leaving out mapped files and shared memory."""
        total = 0
        for pid in [os.getpid(), *self._tree.members()]:
            with suppress(psutil.Error):
                info = psutil.Process(pid).memory_info()
                total += info.rss - info.shared
        return total / MB

    def settle(self) -> float:
        """Records and returns the baseline MB for measuring growth. Call it once everything is loaded."""
        self._settled_mb, self.excess = self.megabytes(), ""
        return self._settled_mb

    def look(self) -> None:
        """Updates `excess`, rarely enough to cost about 1% of a core."""
        start, cpu = time.monotonic(), time.thread_time()  # CPU time, so that a busy machine does not count
        if self._settled_mb is None or self.excess or start < self._next_check:
            return
        if self._limit_mb is not None:
            if (used := self.megabytes()) > self._limit_mb:
                self.excess = f"It used {used:,.0f} MB, above runner_memory_limit_mb={self._limit_mb:g}."
        elif self._node_is_full() and (used := self.megabytes()) > GROWTH * self._settled_mb:
            growth = f"from {self._settled_mb:,.0f} to {used:,.0f} MB"
            self.excess = f"It grew {growth}, and its node is nearly full."
        self._next_check = start + min(100 * (time.thread_time() - cpu), 5)
