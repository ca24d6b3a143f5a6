"""Handling of the signals that ask a run to stop: SIGINT, SIGTERM and SIGHUP."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delays the stop signals until the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        each: signal.signal(each, lambda number, _: received.append(number))
        for each in STOPS
        if signal.getsignal(each) is not None  # a handler from C could not be put back
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def keeping_handlers() -> Iterator[None]:
    """Restores the stop signals' handlers after a block, even if C code replaced them."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {each: signal.getsignal(each) for each in STOPS if is_main}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and (callable(handler) or handler != signal.getsignal(number)):
                signal.signal(number, handler)
