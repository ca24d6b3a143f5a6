"""The threads that step envs side by side, and which of them are on their way to a model."""

import threading
import time
from collections import Counter
from collections.abc import Hashable
from contextvars import ContextVar

lock = threading.Lock()
changed = threading.Condition(lock)  # someone has reached a model, or has finished without
members: set["Member"] = set()  # those in a step or a reset
current: ContextVar["Member | None"] = ContextVar("marl_crew_member", default=None)


class Member:
    def __init__(self, place: int) -> None:
        self.place, self.activity, self.since = place, "", 0.0
        self.calls: Counter[Hashable] = Counter()  # by model, in this activity
        self.at_model = False
        self._habits: dict[str, Counter[Hashable]] = {}  # the calls of its last step, and of its last reset

    def begin(self, activity: str) -> None:
        with lock:
            self.activity, self.calls, self.since = activity, Counter(), time.monotonic()
            members.add(self)

    def end(self) -> None:
        with lock:
            if self in members:
                members.remove(self)
                self._habits[self.activity] = self.calls
                changed.notify_all()

    def is_coming(self, model: Hashable, activity: str) -> bool:
        """Going by what it did last time."""
        usual = self._habits[activity][model] if activity in self._habits else 1
        return self.activity == activity and not self.at_model and self.calls[model] < usual
