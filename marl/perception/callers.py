"""Who calls this process's models, and where those are. It imports no torch, as env workers must not."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

Ask = Callable[..., Any]  # a ModelStore's method by name, then its arguments
model_server: Ask | None = None  # where models are loaded, if not in this process
lock = threading.Lock()
changed = threading.Condition(lock)  # a caller has reached a model, or has finished without
active: set["Caller"] = set()  # those in a step or a reset
current: ContextVar["Caller | None"] = ContextVar("marl_caller", default=None)


class Caller:
    """An env's thread, and the model calls of its step or reset."""

    def __init__(self, index: int) -> None:
        self.index, self.activity, self.since = index, "", 0.0
        self.calls: Counter[Hashable] = Counter()  # by model, in this activity
        self.at_model = False
        self._last_calls: dict[str, Counter[Hashable]] = {}  # those of its last step, and of its last reset

    def begin(self, activity: str) -> None:
        """Marks the start of a step or a reset."""
        with lock:
            self.activity, self.calls, self.since = activity, Counter(), time.monotonic()
            active.add(self)

    def end(self) -> None:
        """Marks its end, so that no batch waits for this thread."""
        with lock:
            if self in active:
                active.remove(self)
                self._last_calls[self.activity] = self.calls
                changed.notify_all()

    def is_expected(self, model: Hashable, activity: str) -> bool:
        """Whether it has yet to call `model` in this activity, going by the last time."""
        usual = self._last_calls[activity][model] if activity in self._last_calls else 1
        return self.activity == activity and not self.at_model and self.calls[model] < usual
