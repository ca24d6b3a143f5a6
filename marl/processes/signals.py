"""Handling of the signals that ask a run to stop: SIGINT, SIGTERM and SIGHUP."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delays the stop signals until the block has ended."""
    received: list[int] = []
    try:
        with keeping_handlers() as kept:
            for each in kept:
                signal.signal(each, lambda number, _: received.append(number))
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def keeping_handlers() -> Iterator[list[signal.Signals]]:
    """Restores the stop signals' handlers after a block, even if C code replaced them.

    Yields the signals that it can restore: those not handled in C, and only on the main thread.
    """
    stops = STOPS if threading.current_thread() is threading.main_thread() else ()
    handlers = {each: handler for each in stops if (handler := signal.getsignal(each)) is not None}
    try:
        yield list(handlers)
    finally:
        for number, handler in handlers.items():
            if callable(handler) or handler != signal.getsignal(number):
                signal.signal(number, handler)
