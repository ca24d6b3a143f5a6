"""One acting policy for all of a runner's shards."""

import threading
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.sampling.acting import Act, Chosen, Exploration

GIVE_WAY_S = 0.002


class _Request(NamedTuple):
    """One shard's observations, while they wait for the policy."""

    obs_batch: ObsBatch
    memory: np.ndarray
    chosen: Future[Chosen]


class SharedPolicy:
    """Calls `act` from many threads, one at a time. `lock` is also held while the weights change."""

    def __init__(self, act: Act, lock: threading.RLock) -> None:
        self._act, self._lock = act, lock
        self._waiting: deque[_Request] = deque()

    def act_alone(
        self, act: Act, obs_batch: ObsBatch, memory: np.ndarray, explore: Exploration | None
    ) -> Chosen:
        """Calls a shard's own `act`, with its own generators, so that a seed repeats."""
        with self._lock:
            return act(obs_batch, memory, explore)

    def act_together(self, obs_batch: ObsBatch, memory: np.ndarray, explore: Exploration | None) -> Chosen:
        """As `act`, in one batch with whoever else is ready. All must explore alike. It waits for no one."""
        own = _Request(obs_batch, memory, Future())
        self._waiting.append(own)
        with self._lock:
            if not own.chosen.done():
                requests = [self._waiting.popleft() for _ in range(len(self._waiting))]
                try:
                    self._answer(requests, explore)
                except BaseException as error:
                    for request in requests:
                        request.chosen.set_exception(error)
        return own.chosen.result()

    def _answer(self, requests: list[_Request], explore: Exploration | None) -> None:
        if len(requests) == 1:
            requests[0].chosen.set_result(self._act(requests[0].obs_batch, requests[0].memory, explore))
            return
        columns = zip(*(vars(request.obs_batch).values() for request in requests), strict=True)
        memory = np.concatenate([request.memory for request in requests])
        actions, log_probs, memory = self._act(ObsBatch(*map(np.concatenate, columns)), memory, explore)
        stop = 0
        for request in requests:
            own = slice(stop, stop := stop + len(request.memory))
            request.chosen.set_result((actions[own], log_probs[own], memory[own]))


def give_way(lock: threading.RLock) -> None:
    """Lets a quick call of the policy end first. A slow one is not waited for, so that a batch gathers.

    Torch gives up the GIL at each operation, and beside busy threads a call would take ten times as long.
    """
    if lock.acquire(timeout=GIVE_WAY_S):
        lock.release()
