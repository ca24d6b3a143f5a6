"""`sampling: lockstep`: rounds that wait for every runner."""

import time
from collections.abc import Mapping
from operator import methodcaller
from typing import Any

from marl.sampling.rollout import Rollout
from marl.sampling.runner import Collected
from marl.training.loop import Loop


class SyncLoop(Loop):
    """Samples and learns in rounds. Where the two overlap, a round still ends with both done.

    So which weights sampled what never depends on timing, and nothing runs between calls to `run_round`.
    """

    _unlearned: Rollout | None = None

    def run_round(self) -> None:
        """Samples one batch and learns from it, or, with overlap, from the one before."""
        if self._unlearned is None or not self._settings.overlaps:
            self._sample_batch(learning=False)
        if self._settings.overlaps:
            self._sample_batch(learning=True)
        else:
            with self.split.timing("learner"):
                self._learn_waiting()

    def get_state(self) -> dict[str, Any]:
        """Also any rollout that awaits learning."""
        state = super().get_state()
        if left := self._unlearned:
            state["unlearned"] = {"streams": left.streams, "steps": left.steps, "version": left.version}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._unlearned = self._left_over(state)

    def _learn_waiting(self) -> None:
        rollout, self._unlearned = self._unlearned, None
        assert rollout is not None
        self._learn(rollout)

    def _sample_batch(self, learning: bool) -> None:
        for fragment in range(self._settings.fragments_per_round):
            self._sample_fragment(learning and not fragment)

    def _sample_fragment(self, learning: bool) -> None:
        """From the runners that are up. They make up for any that is not, so that a batch keeps its size."""
        runners, settings, learning_s = self._runners, self._settings, 0.0

        def meanwhile() -> None:
            nonlocal learning_s
            if learning and self._unlearned:
                self._learn_waiting()
                learning_s = time.perf_counter() - start

        collected: dict[int, Collected] = {}
        while not collected:
            ready = runners.ready(patient=False)
            share = -(-settings.fragment_length * runners.size // len(ready))
            collect = methodcaller("collect", settings.rollout_fragment_length or share)
            start = time.perf_counter()
            with self._metrics.log_time(("timers", "env_runner_sampling_timer")):
                collected = runners.call(dict.fromkeys(ready, collect), None, meanwhile)
        self._rngs |= {str(index): each.rng for index, each in collected.items()}
        self._metrics.aggregate([each.metrics for each in collected.values()], key="env_runners")
        parts = [each.rollout for each in collected.values()]
        for part in parts:
            self._count(part)
        self._unlearned = Rollout.join([self._unlearned, *parts] if self._unlearned else parts)
        side_by_side, wall_s = runners.size if runners.is_remote else 0, time.perf_counter() - start
        self.split.add_round([part.seconds for part in parts], side_by_side, wall_s, learning_s)
