"""What the loop logs during one iteration."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


class IterationMetrics:
    """Nested counters and statistics, which `compile` returns and resets at the end of an iteration."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self.from_callbacks: list[Mapping[str, object]] = []  # of the latest round, for RLlib to merge

    def log_value(self, key: tuple[str, ...], value: float, *, reduce: str) -> None:
        """Adds a value to the iteration's sum, or with `reduce="max"` keeps the highest."""
        values = self._values
        for name in key[:-1]:
            values = values.setdefault(name, {})
        before = values.get(key[-1], 0)
        values[key[-1]] = max(before, value) if reduce == "max" else before + value

    def log_dict(self, values: Mapping[str, Mapping[str, float]], *, key: str, window: int) -> None:
        """Keeps each group's latest statistics."""
        for group, statistics in values.items():
            self._values.setdefault(key, {}).setdefault(group, {}).update(statistics)

    @contextmanager
    def log_time(self, key: tuple[str, ...]) -> Iterator[None]:
        """Adds the block's seconds to the iteration's sum."""
        start = time.perf_counter()
        yield
        self.log_value(key, time.perf_counter() - start, reduce="sum")

    def aggregate(self, logged: Sequence[Mapping[str, object]], *, key: str) -> None:
        """Keeps what callbacks on the runners have logged."""
        self.from_callbacks += filter(None, logged)

    def compile(self) -> dict[str, Any]:
        """The iteration's values. The learners' statistics stay until an update replaces them."""
        values, learners = self._values, self._values.setdefault("learners", {})
        self._values = {"learners": {name: each | {"skipped_updates": 0} for name, each in learners.items()}}
        return values
