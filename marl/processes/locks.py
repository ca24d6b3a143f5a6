"""Taking turns, between processes and between threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from marl.processes import watchdog


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Holds a file lock for a block. No deadline runs while it waits."""
    lock = FileLock(path, thread_local=False)  # a watchdog may release it for a thread that hangs
    while not lock.is_locked:
        watchdog.progress()  # the one ahead has a deadline of its own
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
        """A block that may run beside other readers'."""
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
        """A block that runs alone. New readers wait for it."""
        with self._turn:
            with self._left:
                self._left.wait_for(lambda: not self._readers)
            yield
