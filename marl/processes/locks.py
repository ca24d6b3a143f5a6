"""A file lock between processes, and a read-write lock between threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from marl.processes import watchdog


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Holds a file lock for a block. Time spent waiting for it does not count against the watchdog."""
    lock = FileLock(path, thread_local=False)  # a watchdog may release it for a thread that hangs
    while not lock.is_locked:
        watchdog.progress()  # the lock's holder has its own deadline
        with suppress(Timeout):
            lock.acquire(timeout=0.2)
    try:
        yield
    finally:
        lock.release()


class ReadWriteLock:
    """Many readers, or one writer."""

    def __init__(self) -> None:
        self._turn, self._readers = threading.Lock(), 0
        self._left = threading.Condition()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Holds the lock for reading. Other readers may hold it too."""
        with self._turn, self._left:
            self._readers += 1
        try:
            yield
        finally:
            with self._left:
                self._readers -= 1
                self._left.notify()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Holds the lock exclusively. New readers wait."""
        with self._turn:
            with self._left:
                self._left.wait_for(lambda: not self._readers)
            yield
