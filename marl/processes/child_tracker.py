"""Tracks the processes that envs start, and keeps them apart from those of the user's own script."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from marl.processes import reaper_client
from marl.processes.process_tree import ProcessTree


class ChildTracker:
    """Owns the child processes started inside `taking`, or with `everything` all of this process's."""

    def __init__(self, everything: bool = False) -> None:
        self.tree, self._everything = ProcessTree(), everything
        self._others: dict[int, set[int]] = {}  # by thread: the children that it had before
        self._lock, self._marking = threading.Lock(), int(everything)
        if everything:
            os.environ[self.tree.mark] = "1"
            reaper_client.watch(self.tree)

    @contextmanager
    def taking(self) -> Iterator[None]:
        """Adopts the children that this thread starts inside the block."""
        thread = threading.get_native_id()
        if self._everything or thread in self._others:
            yield
            return
        reaper_client.watch(self.tree)
        self._others[thread] = _children(thread)
        try:
            yield
        finally:
            self.adopt()
            with self._lock:
                del self._others[thread]

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Tags processes started in the block with an environment variable, which even daemons inherit.

        All threads share the environment, so use this only at start-up.
        """
        reaper_client.watch(self.tree)
        with self._lock:
            self._marking += 1
            os.environ[self.tree.mark] = "1"
        try:
            yield
        finally:
            with self._lock:
                self._marking -= 1
                if not self._marking:
                    os.environ.pop(self.tree.mark, None)

    def adopt(self) -> None:
        """Adopts new children by pid, which catches those started with a clean environment and so no tag."""
        with self._lock:
            others = dict(self._others)
            if self._everything:
                others = {int(thread): set() for thread in os.listdir("/proc/self/task")}
            new = {pid for thread, old in others.items() for pid in _children(thread) - old}
            before = dict(self.tree.known)
            for pid in new - before.keys():
                self.tree.adopt(pid)
        if self.tree.known != before:
            reaper_client.watch(self.tree)

    def end(self) -> None:
        """Ends all the processes that it owns."""
        self.adopt()
        self.tree.end()

    def release(self) -> None:
        """Ends all the processes that it owns, and tells the reaper to stop watching them."""
        self.end()
        if not self._everything:
            reaper_client.forget(self.tree)


def _children(thread: int) -> set[int]:
    with suppress(OSError):
        return set(map(int, Path(f"/proc/self/task/{thread}/children").read_bytes().split()))
    return set()
