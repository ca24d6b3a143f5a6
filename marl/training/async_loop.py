"""`sampling: async`: rounds that learn from whatever has come, while every env goes on."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, Final

from marl.config.settings import Settings
from marl.runs.event_log import EventLog
from marl.sampling.rollout import Rollout
from marl.sampling.runner import Delivered
from marl.sampling.runner_pool import RunnerPool
from marl.sampling.shards.sharded_sampler import Fragment
from marl.sampling.shards.stitching import stitched
from marl.training.loop import VERSION, Learn, Loop, Metrics

DROPPED: Final = "num_env_steps_dropped"
POLL_S = 0.1  # the longest that a runner waits for more before it delivers
SILENCE_S = 2.0  # a runner that takes longer to answer is not waited for


@dataclass
class _Standing:
    """What the loop knows of one runner."""

    oldest_version: int = 0
    any_sampling: bool = True
    any_held_back: bool = False
    asked_at: float | None = None
    has_room: bool = False  # some of its steps have left the queue since it was last asked


class AsyncLoop(Loop):
    """Queues the runners' fragments, and learns from the oldest as soon as they fill a batch.

    A shard stops once it is two of its shares of a batch ahead of the learner. That bounds the queue, and
    keeps a fast env from filling batches. A round waits for steps that would else pass `weights_lag_limit`,
    unless their env is overdue; if such steps come later still, they are dropped.
    """

    def __init__(
        self, settings: Settings, runners: RunnerPool, learn: Learn, metrics: Metrics, log: EventLog
    ) -> None:
        super().__init__(settings, runners, learn, metrics, log)
        self._share = settings.fragment_length * settings.fragments_per_round
        self._queue: list[tuple[int, Fragment]] = []  # with their runners
        self._standings: dict[int, _Standing] = defaultdict(_Standing)
        self._restored: Rollout | None = None  # from a checkpoint of a run in lockstep

    def run_round(self) -> None:
        """Waits for one batch, and learns from it."""
        self._metrics.log_value(("env_runners", DROPPED), 0, reduce="sum")
        if self._restored:
            rollout, self._restored = self._restored, None
            self._learn(rollout)
            return
        with self._metrics.log_time(("timers", "env_runner_sampling_timer")):
            self._receive()
            while not self._has_batch():
                self._receive()
        batch = self._take_batch()
        start = time.perf_counter()
        self._learn(stitched(batch))
        self.split.add_learning(time.perf_counter() - start)

    def set_state(self, state: Mapping[str, Any]) -> None:
        while self._runners.awaited():  # they were sampled by the weights before
            self._runners.poll()
        self._runners.call(dict.fromkeys(self._runners.ready(), methodcaller("drop_samples")))
        self._queue, self._restored = [], self._left_over(state)
        self._standings.clear()
        super().set_state(state)

    def _missing(self) -> int:
        queued = sum(fragment.rollout.steps for _, fragment in self._queue)
        return self._share * self._settings.total_envs - queued

    def _receive(self) -> None:
        """Asks each runner that is free for its part of what is missing, and takes in the first answers."""
        ready, awaited = self._runners.ready(patient=False), self._runners.awaited()
        missing = self._missing()
        wanted = max(-(-missing // len(ready)), 1)
        # With a batch at hand the call only brings weights, unless the round waits for late steps.
        timeout_s = 0 if self._has_batch() else POLL_S / (len(ready) if not self._runners.is_remote else 1)
        for index in ready:
            if index not in awaited:
                standing, queued = self._standings[index], Counter[int]()
                for fragment in (fragment for runner, fragment in self._queue if runner == index):
                    queued[fragment.shard] += fragment.rollout.steps
                standing.any_sampling |= standing.has_room
                standing.has_room, standing.asked_at = False, time.monotonic()
                self._runners.submit(
                    index, methodcaller("deliver", self._share, dict(queued), wanted, timeout_s)
                )
        for index, delivered in self._runners.poll(patient=not self._has_batch()).items():
            self._take_in(index, delivered)

    def _take_in(self, runner: int, delivered: Delivered) -> None:
        standing, delivery = self._standings[runner], delivered.delivery
        standing.oldest_version = delivery.oldest_version
        standing.any_sampling, standing.any_held_back = delivery.any_sampling, delivery.any_held_back
        standing.asked_at, self._rngs[str(runner)] = None, delivered.rng
        self._metrics.aggregate([delivered.metrics], key="env_runners")
        for fragment in delivery.fragments:
            if self.counts[VERSION] - fragment.rollout.version <= self._settings.weights_lag_limit:
                self._queue.append((runner, fragment))
                continue
            self._note(runner, fragment)
            self._metrics.log_value(("env_runners", DROPPED), fragment.rollout.steps, reduce="sum")

    def _has_batch(self) -> bool:
        now, last_chance = time.monotonic(), self.counts[VERSION] - self._settings.weights_lag_limit
        standings = [self._standings[index] for index in self._runners.up]
        heard = [each for each in standings if now - (each.asked_at or now) < SILENCE_S]
        if not self._queue or any(each.oldest_version <= last_chance for each in heard):
            return False
        if self._missing() <= 0:
            return True
        # Too many envs are out for the others to fill a batch.
        is_stalled = not any(each.any_sampling or each.has_room for each in heard)
        return is_stalled and any(each.any_held_back for each in heard)

    def _take_batch(self) -> list[Rollout]:
        """The oldest fragments that fill a batch, and any more that the next round could not use."""
        last_chance = self.counts[VERSION] - self._settings.weights_lag_limit
        room, batch, left = self._share * self._settings.total_envs, [], []
        for runner, fragment in self._queue:
            if room > 0 or fragment.rollout.version <= last_chance:
                room -= fragment.rollout.steps
                batch.append(fragment.rollout)
                self._note(runner, fragment)
            else:
                left.append((runner, fragment))
        self._queue = left
        return batch

    def _note(self, runner: int, fragment: Fragment) -> None:
        self._standings[runner].has_room = True
        self._count(fragment.rollout)
        self.split.add_share(fragment.rollout.seconds, fragment.envs / self._settings.total_envs)
