"""Taking turns between processes, with no deadline running meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from marl.processes import watchdog


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Holds a file lock for a block."""
    lock = FileLock(path, thread_local=False)  # a watchdog may release it for a thread that hangs
    while not lock.is_locked:
        watchdog.progress()  # the one ahead has a deadline of its own
        with suppress(Timeout):
            lock.acquire(timeout=0.2)
    try:
        yield
    finally:
        lock.release()
