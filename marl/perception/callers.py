"""Tracks which env threads may call a model, for batching. Must not import torch: env workers load it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

Ask = Callable[..., Any]  # takes the name of a ModelStore method, then its arguments
model_server: Ask | None = None  # set when the models live in another process
lock = threading.Lock()
changed = threading.Condition(lock)  # notified when a caller reaches a model or ends its step
active: set["Caller"] = set()  # callers that are inside a step or a reset
current: ContextVar["Caller | None"] = ContextVar("marl_caller", default=None)


class Caller:
    """One env's thread, with a count of the model calls in its current step or reset."""

    def __init__(self, index: int) -> None:
        self.index, self.activity, self.since = index, "", 0.0
        self.calls: Counter[Hashable] = Counter()  # by model, in the current step or reset
        self.at_model = False
        self._last_calls: dict[str, Counter[Hashable]] = {}  # the counts of its previous step and reset

    def begin(self, activity: str) -> None:
        """Marks the start of a step or a reset."""
        with lock:
            self.activity, self.calls, self.since = activity, Counter(), time.monotonic()
            active.add(self)

    def end(self) -> None:
        """Marks the end of the step or reset, so that no batch waits for this thread."""
        with lock:
            if self in active:
                active.remove(self)
                self._last_calls[self.activity] = self.calls
                changed.notify_all()

    def is_expected(self, model: Hashable, activity: str) -> bool:
        """Whether this thread is still likely to call `model`, judging by its previous step or reset."""
        usual = self._last_calls[activity][model] if activity in self._last_calls else 1
        return self.activity == activity and not self.at_model and self.calls[model] < usual
