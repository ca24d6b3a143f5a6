"""A limit on one env step or reset."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from marl.errors import EnvError


@contextmanager
def step_deadline(seconds: float | None, runner_index: int) -> Iterator[Callable[[], object]]:
    """Yields a function that winds the clock again. When it runs out, the wait raises EnvError.

    A signal interrupts sleeps, sockets and locks, and the traceback shows where the env was stuck. Only a
    process's main thread gets signals; that is where Ray runs a runner.
    """
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return

    def expire(number: int, frame: object) -> None:
        raise EnvError(
            f"An env of runner {runner_index} took more than step_timeout_s={seconds:g} to answer."
        )

    handler = signal.signal(signal.SIGALRM, expire)
    earlier = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield lambda: signal.setitimer(signal.ITIMER_REAL, seconds)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *earlier)
