"""A runner's shards behind Sampler's interface, and their sampling at their own pace."""

import atexit
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, wait
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from marl.envs.vector.pool import EnvPool
from marl.errors import Stopped
from marl.sampling.rollout import Episode, Rollout
from marl.sampling.sampler import RngState, Way
from marl.sampling.shards.shard import Progress, Shard

T = TypeVar("T")
SHARES_AHEAD = 2  # how many of its shares of a batch a shard may be ahead of the learner
PAUSE_WAIT_S = 5.0


class Fragment(NamedTuple):
    """A rollout of one shard."""

    shard: int
    envs: int
    rollout: Rollout


class Delivery(NamedTuple):
    """The fragments that a runner has finished, and how its shards stand. Overdue ones do not count."""

    fragments: list[Fragment]
    oldest_version: int  # that any later fragment can have
    any_sampling: bool
    any_held_back: bool  # until the learner has caught up


class ShardedSampler:
    """Samples and plays with all the shards side by side."""

    held_up = False  # a long restart holds up only its own shard

    def __init__(self, shards: list[Shard], progress: Progress) -> None:
        self._shards, self._progress = shards, progress
        self.pools: list[EnvPool] = [shard.sampler.envs for shard in shards]
        self.envs, self.rng = self.pools[0], np.random.default_rng([self.pools[0].workers[0].context.seed, 3])
        self._changed = threading.Condition()
        self._finished: list[Fragment] = []
        self._at_limit: set[Shard] = set()
        self._saved_rng: dict[Shard, RngState] = {}
        self._restarting: set[Shard] = set()
        atexit.register(self.close)  # torch aborts if its threads are still at work as Python ends

    def deliver(self, share: int, queued: Mapping[int, int], wanted: int, timeout_s: float) -> Delivery:
        """What the shards have sampled, once that is `wanted` env steps, or after `timeout_s`.

        They go on meanwhile, and afterwards. `share` is an env's part of a batch, and `queued` has each
        shard's delivered env steps that still await learning.
        """
        with self._changed:
            unlearned = Counter(queued)
            for fragment in self._finished:
                unlearned[fragment.shard] += fragment.rollout.steps
            for index, shard in enumerate(self._shards):
                if unlearned[index] < shard.unlearned and shard in self._at_limit:
                    shard.wake()
                    self._at_limit.remove(shard)
                    self._changed.notify_all()
                shard.unlearned = unlearned[index]
                if shard.job.done():
                    self._prepare(shard)
                    shard.streams = True
                    shard.begin(partial(self._stream, index, share))
            self._changed.wait_for(lambda: self._has_enough(wanted), timeout_s)
            fragments, self._finished = self._finished, []
            active = [each for each in self._shards if each not in self._at_limit and not each.is_overdue]
            versions = [version for shard in active if (version := shard.version) is not None]
            return Delivery(
                fragments, min([self._progress()[0], *versions]), bool(active), bool(self._at_limit)
            )

    def collect(self, steps: int, env_steps: int, explore: bool = True) -> Rollout:
        """As Sampler's. It waits for every shard."""
        parts = self._each({s: partial(s.sampler.collect, steps, env_steps, explore) for s in self._idle()})
        rollout, seconds = Rollout.join(parts), Counter[str]()
        for part in parts:
            seconds.update({name: spent / len(parts) for name, spent in part.seconds.items()})
        rollout.seconds = dict(seconds)
        return rollout

    def play(self, seeds: Sequence[int], way: Way) -> list[Episode]:
        """As Sampler's, with the seeds dealt out."""
        shards = self._idle()
        jobs = {
            shard: partial(shard.sampler.play, seeds[place :: len(shards)], way)
            for place, shard in enumerate(shards[: len(seeds)])
        }
        return [episode for played in self._each(jobs) for episode in played]

    def restart(self) -> None:
        """Makes each shard's next job begin with new episodes."""
        self._pause()
        self._restarting.update(self._shards)

    def drop_samples(self) -> None:
        """Starts afresh, with nothing that awaits learning."""
        self.restart()
        self._finished = []

    def set_rng(self, state: RngState) -> None:
        """Goes on from a saved generator, with new episodes."""
        self.restart()
        self.rng.bit_generator.state = state
        for shard, seed in zip(self._shards, self.draw_seeds(len(self._shards)), strict=True):
            self._saved_rng[shard] = np.random.default_rng(seed).bit_generator.state

    def rng_state(self) -> RngState:
        """A state for `set_rng`. It moves on each time, so that a resumed run plays new episodes."""
        self.rng.random()
        return self.rng.bit_generator.state

    def draw_seeds(self, count: int) -> list[int]:
        """Seeds for training episodes."""
        return self.rng.integers(2**30, size=count).tolist()

    def settle(self) -> None:
        """Does nothing: its models take new weights between two calls."""

    def close(self) -> None:
        """Ends the shards' threads. An env that keeps one waiting is given up."""
        atexit.unregister(self.close)
        for shard in self._shards:
            shard.sampler.supervisor.stopped = True
        self._pause()
        for shard in self._shards:
            for worker in [] if shard.job.done() else shard.sampler.envs.workers:
                worker.abandon(Stopped())
        wait([shard.job for shard in self._shards], PAUSE_WAIT_S)

    def _stream(self, index: int, share: int) -> None:
        # Short fragments let a batch fill evenly, but each has a fixed cost.
        shard, length = self._shards[index], max(share // 4, min(share // 2, 8), 1)
        envs = shard.sampler.envs.num_envs
        limit = SHARES_AHEAD * share * envs
        shard.version = None
        shard.wake()
        try:
            while True:
                with self._changed:
                    while shard.streams and shard.unlearned >= limit:
                        self._at_limit.add(shard)
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: shard not in self._at_limit)
                if not shard.streams:
                    return
                rollout = shard.fragment(min(length, -(-(limit - shard.unlearned) // envs)))
                with self._changed:
                    if rollout.steps:
                        self._finished.append(Fragment(index, envs, rollout))
                    shard.unlearned, shard.version = shard.unlearned + rollout.steps, None
                    self._changed.notify_all()
        finally:
            shard.streams = False

    def _has_enough(self, wanted: int) -> bool:
        steps = sum(fragment.rollout.steps for fragment in self._finished)
        return steps >= wanted or (steps > 0 and len(self._at_limit) == len(self._shards))

    def _pause(self) -> None:
        with self._changed:
            for shard in self._shards:
                shard.streams = False
            self._at_limit.clear()
            self._changed.notify_all()
        wait([shard.job for shard in self._shards], PAUSE_WAIT_S)

    def _idle(self) -> list[Shard]:
        """The shards that can take a job, once there is one. Those that hang are left out."""
        self._pause()
        wait([shard.job for shard in self._shards], return_when=FIRST_COMPLETED)
        idle = [shard for shard in self._shards if shard.job.done()]
        for shard in idle:
            self._prepare(shard)
        return idle

    def _prepare(self, shard: Shard) -> None:
        """Raises what ended its last job, once, and applies what had to wait for that end."""
        if error := shard.job.exception():
            shard.begin(lambda: None).result()
            raise error
        if shard in self._saved_rng:
            shard.sampler.set_rng(self._saved_rng.pop(shard))
        if shard in self._restarting:
            self._restarting.remove(shard)
            shard.sampler.restart()

    def _each(self, jobs: Mapping[Shard, Callable[[], T]]) -> list[T]:
        futures = [shard.begin(job) for shard, job in jobs.items()]
        wait(futures, return_when=FIRST_EXCEPTION)
        for shard in jobs:
            if shard.job.done():
                self._prepare(shard)
        return [future.result() for future in futures]
