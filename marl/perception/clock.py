"""Measures the time that this process spends in models. Overlapping calls count once."""

import threading
import time


class Clock:
    """A context manager that adds up the time during which at least one thread is inside it."""

    def __init__(self) -> None:
        self._lock, self._inside, self._total = threading.Lock(), 0, 0.0

    def __enter__(self) -> None:
        self._change(+1)

    def __exit__(self, *_: object) -> None:
        self._change(-1)

    @property
    def seconds(self) -> float:
        """The total so far."""
        with self._lock:
            return self._total + (time.perf_counter() if self._inside else 0.0)

    def _change(self, step: int) -> None:
        with self._lock:
            if not (self._inside and self._inside + step):  # the first one in, or the last one out
                self._total -= step * time.perf_counter()
            self._inside += step


in_models = Clock()
