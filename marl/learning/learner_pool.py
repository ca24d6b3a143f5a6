"""A run's learners, as the trainer calls them."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np

from marl.learning.learner import State, Statistics, TeamLearner
from marl.runs.tensor_file import Streamed
from marl.sampling.opponents import Weights
from marl.sampling.rollout import Rollout

T = TypeVar("T")
Ask = Callable[[Callable[[TeamLearner], Any]], Any]  # calls a function on one particular learner


class LearnerPool:
    """One learner in this process. `RemoteLearnerPool` extends it to learners in Ray actors."""

    def __init__(self, local: TeamLearner | None) -> None:
        self.local = local

    def update(self, rollout: Rollout, timesteps: dict[str, int]) -> Statistics:
        """Learns from the rollout, and returns each group's statistics."""
        return self.first(methodcaller("learn_from", rollout, timesteps))

    def each(self, function: Callable[[TeamLearner], T]) -> list[T]:
        """The function's result on every learner."""
        return [self.first(function)]

    def first(self, function: Callable[[TeamLearner], T]) -> T:
        """The function's result on the first learner. All learners hold the same state."""
        assert self.local is not None
        return function(self.local)

    def acting_weights(self) -> Weights:
        """The weights that runners need, by group."""
        return self.first(lambda learner: learner.module.get_state(inference_only=True))

    def set_state(self, state: State) -> None:
        """Gives every learner whichever parts `state` has."""
        self.each(methodcaller("set_state", state))

    @contextmanager
    def snapshot(self) -> Iterator[State]:
        """The first learner's state. Another thread may read its replay in pieces while learning goes on."""
        key = uuid.uuid4().hex
        state, layouts = self.first(methodcaller("snapshot", key))
        ask = self._bound_to_first()

        def pieces(group: str, column: str) -> Iterator[np.ndarray]:
            while (piece := ask(methodcaller("read_snapshot", key, group, column))) is not None:
                yield piece

        for group, columns in layouts.items():
            state.setdefault("replay", {})[group] = {
                name: Streamed(shape, dtype, pieces(group, name)) for name, (shape, dtype) in columns.items()
            }
        try:
            yield state
        finally:
            with suppress(OSError):
                ask(methodcaller("drop_snapshot", key))

    def stop(self) -> None:
        """Ends any learner processes, and any compiler that is still at work."""
        if self.local:
            self.local.forget_compiled()
            self.local.drop_recorded()

    def _bound_to_first(self) -> Ask:
        """A way to call the present first learner from any thread. It raises OSError once that is lost."""
        return self.first
