"""Resets that run on their envs' threads while the other envs step."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import NamedTuple

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.vector.pool import EnvPool

QUICK_S = 0.02  # such resets are waited for, so that envs stay in step and a seed repeats
PATIENCE_S = 0.25  # for one that was quick until now


class Reset(NamedTuple):
    """A reset that has begun, and its future result."""

    seed: int
    obs_batch: Future[ObsBatch]
    began: float


class Resets:
    """The resets under way in a pool whose envs run `together`."""

    def __init__(self, envs: EnvPool) -> None:
        self._envs = envs
        self.under_way: dict[int, Reset] = {}
        self._took: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=2))  # one may be an outlier

    def begin(self, indices: np.ndarray, seeds: Sequence[int]) -> None:
        """Starts resets of the envs at `indices`."""
        now, futures = time.monotonic(), self._envs.begin_resets(indices, seeds)
        for env, seed, future in zip(indices.tolist(), seeds, futures, strict=True):
            self.under_way[env] = Reset(seed, future, now)
            future.add_done_callback(partial(_note_time, self._took[env], now))

    def wait(self) -> None:
        """Returns once every reset has ended."""
        wait([reset.obs_batch for reset in self.under_way.values()])

    def take(self, patient: bool, anyone_stepping: bool) -> dict[int, Reset]:
        """Removes and returns the resets that have ended, by env; with `patient`, it waits for all."""
        if not (resets := self.under_way):
            return {}
        futures = [reset.obs_batch for reset in resets.values()]
        if patient:
            self.wait()
        elif quick := [each for env, each in resets.items() if min(self._took[env], default=0) < QUICK_S]:
            deadline = max(reset.began for reset in quick) + PATIENCE_S
            wait([reset.obs_batch for reset in quick], max(deadline - time.monotonic(), 0))
        if not anyone_stepping and wait(futures, PATIENCE_S, FIRST_COMPLETED).done:
            wait(futures, QUICK_S)  # for those just behind the first
        return {env: resets.pop(env) for env in sorted(resets) if resets[env].obs_batch.done()}


def _note_time(took: deque[float], began: float, _: object) -> None:
    took.append(time.monotonic() - began)
