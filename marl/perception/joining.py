"""Running several callers' calls to a model as one batch, where that gives the same answers."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from marl.perception import batches
from marl.perception.batches import Call

logger = logging.getLogger("marl")
CHECKS, FAILURES = 2, 3


class Joiner:
    """The first joint batches are checked against separate calls, since a model may mix its rows."""

    def __init__(self, name: str, infer: Callable[[Call], Any], tolerance: float) -> None:
        self._name, self._infer, self._tolerance = name, infer, tolerance
        # All by the calls' signature.
        self._checks: dict[Hashable, int] = {}  # on inputs that differed
        self._failures: Counter[Hashable] = Counter()  # in a row

    def can_join(self, kind: Hashable) -> bool:
        return self._failures[kind] < FAILURES

    def join(self, kind: Hashable, calls: Sequence[Call]) -> list[Any] | None:
        """Each call's outputs, or None if they must be made one by one."""
        sizes = [batches.batch_size(call) or 0 for call in calls]
        if len(calls) < 2 or not all(sizes) or not self.can_join(kind):
            return None
        try:
            outputs = self._infer(batches.join(calls))
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            answers = [batches.rows(outputs, start, stop) for start, stop in bounds]
            sound = batches.batch_size(outputs) == sum(sizes) and self._check(kind, calls, answers)
        except Exception:  # one bad call must not fail the others
            self._failures[kind] += 1
            return None
        self._failures[kind] = 0 if sound else FAILURES
        if not sound:
            logger.warning(
                "%s answers differently in a joint batch, so each env's call runs alone, which is slower. "
                "To be joined, its inputs and outputs need a first axis of independent rows.",
                self._name,
            )
        return answers if sound else None

    def _check(self, kind: Hashable, calls: Sequence[Call], answers: list[Any]) -> bool:
        if self._checks.get(kind, 0) >= CHECKS:
            return True
        telling = not batches.agree(calls[0], calls[-1], 0)
        if kind in self._checks and not telling:
            return True
        self._checks[kind] = self._checks.get(kind, 0) + telling
        return all(batches.agree(answers[end], self._infer(calls[end]), self._tolerance) for end in (0, -1))
