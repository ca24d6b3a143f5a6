"""Dynamic batching: runs several callers' calls to a model as one batch, if its rows are independent."""

import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from marl.perception import batches, callers
from marl.perception.batches import Call
from marl.perception.callers import Caller

logger = logging.getLogger("marl")
SHORTEST_WAIT_S, LONGEST_WAIT_S = 0.01, 0.05  # how long to wait for a late caller, plus two calls' time
FUTILE_WAITS, SKIPPED_WAITS = 3, 100  # after 3 waits in which nobody came, the next 100 calls do not wait
FAILURES = 3  # after this many failed batches in a row, such calls run singly


@dataclass
class _Request:
    """An env thread's call, while it waits for a batch."""

    caller: Caller
    signature: Hashable
    call: Call
    done: bool = False
    outputs: tuple[object] | None = None  # None means that the caller runs the call itself


class DynamicBatcher:
    """Batches the calls to one model. Env threads use `submit`; a model server uses `join` on its queue.

    The user must declare the model's rows independent, since no test on sample inputs can prove that.
    """

    def __init__(self, name: str, infer: Callable[[Call], object]) -> None:
        self._name, self._infer = name, infer
        self._failures: Counter[Hashable] = Counter()  # consecutive failures, by call signature
        self._waiting: list[_Request] = []
        self._leader: Caller | None = None  # the caller that collects and runs the next batch
        self._batch_done = threading.Condition(callers.lock)
        self._call_s, self._futile_waits = 0.0, 0

    def submit(self, caller: Caller, call: Call) -> object:
        """Returns the call's outputs, after batching it with the calls expected from other env threads."""
        request = _Request(caller, batches.signature(call), call)
        with callers.lock:
            caller.calls[self] += 1
            if batches.batch_size(call) and self._can_join(request.signature):
                caller.at_model = True
                self._waiting.append(request)
                if self._all_arrived():
                    callers.changed.notify_all()
                while not request.done and self._leader in callers.active:  # a hung leader leaves `active`
                    self._batch_done.wait(1)
            else:
                request.done = True
                callers.changed.notify_all()
            requests = [] if request.done else self._collect(caller)
        if requests:
            self._run(requests, request)
        return request.outputs[0] if request.outputs else self._infer(call)

    def join(self, signature: Hashable, calls: Sequence[Call]) -> list[object]:
        """Runs the calls as one batch and returns each one's outputs, or [] if they must run singly."""
        sizes = [batches.batch_size(call) or 0 for call in calls]
        if len(calls) < 2 or not all(sizes) or not self._can_join(signature):
            return []
        try:
            outputs = self._infer(batches.join(calls))
        except Exception:  # one bad call must not fail the others
            self._failures[signature] += 1
            return []
        if batches.batch_size(outputs) != sum(sizes):
            self._failures[signature] = FAILURES
            logger.warning(
                "Not all outputs of %s have a row for each input, so each env's call runs alone.", self._name
            )
            return []
        self._failures[signature] = 0
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [batches.rows(outputs, start, stop) for start, stop in bounds]

    def _can_join(self, signature: Hashable) -> bool:
        return self._failures[signature] < FAILURES

    def _all_arrived(self) -> bool:
        activity = self._waiting[-1].caller.activity
        return not any(caller.is_expected(self, activity) for caller in callers.active)

    def _collect(self, leader: Caller) -> list[_Request]:
        self._leader = leader
        if self._futile_waits < FUTILE_WAITS:
            wait_s = min(max((time.monotonic() - leader.since) / 4, SHORTEST_WAIT_S), LONGEST_WAIT_S)
            complete = callers.changed.wait_for(self._all_arrived, wait_s + 2 * self._call_s)
            # A lock in the env's own code can stop the other threads from ever arriving.
            self._futile_waits = 0 if complete or len(self._waiting) > 1 else self._futile_waits + 1
        else:
            self._futile_waits = (self._futile_waits + 1) % (FUTILE_WAITS + SKIPPED_WAITS)
        requests, self._waiting = self._waiting, []
        return sorted(requests, key=lambda request: request.caller.index)

    def _run(self, requests: list[_Request], own: _Request) -> None:
        start = time.monotonic()
        try:
            for signature in dict.fromkeys(request.signature for request in requests):
                alike = [request for request in requests if request.signature == signature]
                answers = self.join(signature, [request.call for request in alike])
                for request, outputs in zip(alike, answers, strict=False):
                    request.outputs = (outputs,)
            if len(requests) == 1:  # stay the leader meanwhile, so that new calls queue up for the next batch
                own.outputs = (self._infer(own.call),)
        finally:
            with callers.lock:
                if self._leader is own.caller:
                    self._leader = None
                self._call_s = min(time.monotonic() - start, LONGEST_WAIT_S)
                for request in requests:
                    request.done, request.caller.at_model = True, False
                self._batch_done.notify_all()
