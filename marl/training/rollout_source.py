"""Where the loop's batches come from: it asks the runners for rollouts until they fill one."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from marl.config.settings import Settings
from marl.sampling.runner import Sample
from marl.sampling.runner_pool import RunnerPool
from marl.sampling.stream import Backlog, Request
from marl.sampling.timing import TimeSplit

SHARES_AHEAD = 2  # with async, an env pauses once it has this many of its shares of a batch unlearned
DELIVERY_S = 0.25  # the longest that an async runner waits for more steps before it answers
POLL_S = 0.1
SILENCE_S = 2.0  # an async runner that takes longer to answer is not waited for
NO_BACKLOG = Backlog(np.zeros(0), -1, 0, True, False)  # of a runner that has not answered yet


class Received(NamedTuple):
    """A runner's answer."""

    runner: int
    sample: Sample
    is_stale: bool  # its weights are too old to learn from


class RunnerRollouts:
    """Fills batches from runners. In lockstep it waits for every runner, and with async for the first.

    With async, a batch also waits for steps that would else pass `weights_lag_limit`, unless their env or
    their runner is overdue. If such steps come later still, they are stale.
    """

    def __init__(self, settings: Settings, runners: RunnerPool) -> None:
        self._settings, self._runners, self._is_async = settings, runners, settings.sampling == "async"
        self._share = settings.fragment_length * settings.fragments_per_round  # one env's steps in a batch
        self._requests: dict[int, Future[Sample]] = {}  # by runner, as are the next two
        self._requested_at: dict[int, float] = {}
        self._backlogs: dict[int, Backlog] = {}
        self._received: list[Received] = []
        self._version = self._fragments = 0

    def next_batch(self, version: int, split: TimeSplit, meanwhile: Callable[[], None]) -> list[Received]:
        """The answers that fill a batch for the weights of `version`, in order.

        `meanwhile` runs once, while remote runners sample.
        """
        runners, self._version, is_first = self._runners, version, True
        while is_first or not self._is_full():
            start = time.perf_counter()
            self._request()
            requested = time.perf_counter()
            if is_first:
                meanwhile()
            is_first, learning_s = False, time.perf_counter() - requested
            # With async it soon looks again, since a runner may have become overdue or have come up.
            samples = runners.results(self._requests, not self._is_async, POLL_S if self._is_async else None)
            for index, sample in samples.items():
                is_stale = self._is_async and sample.rollout.version < self._oldest_usable
                self._received.append(Received(index, sample, is_stale))
                if sample.backlog:
                    self._backlogs[index] = sample.backlog
                    split.add_share(sample.rollout.seconds, 1 / runners.size)
            if samples and not self._is_async:
                self._fragments += 1
                spent, wall_s = (
                    [each.rollout.seconds for each in samples.values()],
                    time.perf_counter() - start,
                )
                split.add_round(spent, runners.size if runners.is_remote else 0, wall_s, learning_s)
        received, self._received, self._fragments = self._received, [], 0
        return received

    def clear(self) -> None:
        """Drops all that has been sampled and not yet taken, here and in the runners."""
        self._requests, self._backlogs, self._received, self._fragments = {}, {}, [], 0
        if self._is_async:
            self._runners.call(dict.fromkeys(self._runners.ready(), methodcaller("drop_samples")))

    @property
    def _oldest_usable(self) -> int:
        return self._version - self._settings.weights_lag_limit

    def _missing(self) -> int:
        steps = sum(each.sample.rollout.steps for each in self._received if not each.is_stale)
        return self._share * self._settings.total_envs - steps

    def _request(self) -> None:
        """Asks each runner that is free for its part. They make up for any runner that is down."""
        runners, settings = self._runners, self._settings
        ready = runners.ready(wait=False)
        for index in (index for index in ready if index not in self._requests):
            if not self._is_async:
                share = -(-settings.fragment_length * runners.size // len(ready))
                ask = methodcaller("collect", settings.rollout_fragment_length or share)
            elif self._missing() > 0 or self._holds_old_steps(index):
                ask = methodcaller("deliver", self._async_request(index, len(ready)))
            else:
                continue
            self._requested_at[index] = time.monotonic()
            self._requests[index] = runners.submit(index, ask)

    def _async_request(self, index: int, ready: int) -> Request:
        allowance = np.full(self._settings.num_envs_per_env_runner, SHARES_AHEAD * self._share)
        for runner, sample, is_stale in self._received:
            if runner == index and sample.backlog and not is_stale:
                allowance -= sample.backlog.delivered
        timeout_s = DELIVERY_S / (1 if self._runners.is_remote else ready)  # local runners are asked in turn
        return Request(max(-(-self._missing() // ready), 0), timeout_s, self._oldest_usable, allowance)

    def _holds_old_steps(self, index: int) -> bool:
        """Whether a runner may have steps that only this batch can use."""
        return self._backlogs.get(index, NO_BACKLOG).oldest_version <= self._oldest_usable

    def _is_full(self) -> bool:
        if not self._is_async:
            return self._fragments >= self._settings.fragments_per_round
        silent = {
            index for index in self._requests if time.monotonic() - self._requested_at[index] > SILENCE_S
        }
        heard, missing = set(self._runners.up) - silent, self._missing()
        if missing == self._share * self._settings.total_envs or any(map(self._holds_old_steps, heard)):
            return False
        # So many envs may be out that the others cannot fill a batch. An answer from before the last update
        # cannot show that, since its envs have a new allowance now.
        backlogs = [self._backlogs.get(index, NO_BACKLOG) for index in heard]
        has_more = any(each.has_more or each.version < self._version for each in backlogs)
        return missing <= 0 or (not has_more and any(each.has_paused for each in backlogs))
