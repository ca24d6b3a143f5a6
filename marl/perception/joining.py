"""Running several callers' calls to a model as one batch, where that gives the same answers."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from marl.perception import batches
from marl.perception.batches import Call

logger = logging.getLogger("marl")
CHECKS, CHECK_EVERY, FAILURES = 2, 32, 3


class Joiner:
    """A model may mix its rows, so the first joint batches, and a few after, are held against lone calls."""

    def __init__(self, name: str, infer: Callable[[Call], Any], tolerance: float, wanted: bool) -> None:
        self._name, self._infer, self._tolerance, self._wanted = name, infer, tolerance, wanted
        # All by the calls' signature.
        self._joins: Counter[Hashable] = Counter()
        self._checks: Counter[Hashable] = Counter()  # on inputs that differed
        self._failures: Counter[Hashable] = Counter()  # in a row

    def can_join(self, kind: Hashable) -> bool:
        return self._wanted and self._failures[kind] < FAILURES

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
                "%s answers differently in a joint batch, so from now on each env's call runs alone. Give "
                "it a first axis of independent rows, or pass join_calls=False to marl.load_model.",
                self._name,
            )
        return answers if sound else None

    def _check(self, kind: Hashable, calls: Sequence[Call], answers: list[Any]) -> bool:
        self._joins[kind] += 1
        turn, since = divmod(self._joins[kind] - 1, CHECK_EVERY)
        if self._checks[kind] < CHECKS:
            telling = not batches.agree(calls[0], calls[-1], 0)
            self._checks[kind] += telling
            chosen = [0, -1] if telling or not since else []
        else:
            chosen = [] if since else [turn % len(calls)]
        alone = ((answers[index], self._infer(batches.copy(calls[index]))) for index in chosen)
        return all(batches.agree(joint, own, self._tolerance) for joint, own in alone)
