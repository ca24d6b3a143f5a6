"""The core of a model server: its models, and one thread that batches and runs all runners' calls."""

import pickle
import queue
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from marl.errors import WeightsError
from marl.perception import batches
from marl.perception.batcher import DynamicBatcher
from marl.perception.batches import Call, Nested
from marl.perception.model import Identity, LocalModel
from marl.perception.served import Recipe, UnknownModel
from marl.processes.watchdog import Watchdog

LONGEST_WAIT_S = 0.005  # for other runners' calls; also capped at half the duration of a call
RECENT_S = 1.0


@dataclass
class _Job:
    """One request to the store's thread."""

    caller: Hashable
    method: str
    arguments: tuple[Nested, ...]
    answer: Future[object] = field(default_factory=Future)


class ModelStore:
    """A server's models, by their recipes' keys."""

    def __init__(self, device: str, watchdog: Watchdog) -> None:
        self.models: dict[str, LocalModel] = {}
        self.calls = self.batches = 0
        self._device, self._watchdog = device, watchdog
        self._timer = watchdog.timer("A model", on_expiry=lambda error: None)  # it cannot be interrupted
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._callers: dict[Hashable, float] = {}
        self._batchers: dict[str, DynamicBatcher] = {}
        self._last_s = 0.0
        threading.Thread(target=self._work, name="marl-models", daemon=True).start()

    def ask(self, caller: Hashable, method: str, *arguments: object) -> object:
        """Queues a `load`, `offer` or `infer` request and waits for its result. Thread-safe."""
        job = _Job(caller, method, arguments)
        self._jobs.put(job)
        return job.answer.result()

    def _work(self) -> None:
        while True:
            alike: dict[tuple[str, Hashable], list[_Job]] = {}
            for job in self._gather():
                if job.method == "infer":
                    alike.setdefault((job.arguments[0], batches.signature(job.arguments[1])), []).append(job)
                else:
                    with self._watchdog.starting_up():
                        self._timer.start("loading", self._watchdog.start_s, "start_timeout_s")
                        _settle(job, getattr(self, f"_{job.method}"))
            for (key, signature), jobs in alike.items():
                start = time.monotonic()
                self.calls += len(jobs)
                batcher, calls = self._batchers.get(key), [job.arguments[1] for job in jobs]
                if batcher and (answers := batcher.join(signature, calls)):
                    for job, outputs in zip(jobs, answers, strict=True):
                        job.answer.set_result(outputs)
                else:
                    for job in jobs:
                        _settle(job, self._infer)
                self._last_s = time.monotonic() - start
            self._timer.stop()

    def _gather(self) -> list[_Job]:
        jobs, now = [self._jobs.get()], time.monotonic()
        self._callers = {caller: last for caller, last in self._callers.items() if now - last < RECENT_S}
        deadline = now + (min(self._last_s / 2, LONGEST_WAIT_S) if self._batchers else 0)
        with suppress(queue.Empty):
            while True:
                awaited = self._callers.keys() - {job.caller for job in jobs}
                jobs.append(self._jobs.get(timeout=max(deadline - time.monotonic(), 0) if awaited else 0))
        self._callers.update((job.caller, now) for job in jobs)
        return jobs

    def _infer(self, key: str, call: Call) -> object:
        self._timer.start("its call", self._watchdog.step_s)
        self.batches += 1
        return self._model(key).infer(call)

    def _offer(self, key: str, weights: bytes, take: bool) -> Identity:
        self._model(key).offer(weights, take)
        return self.models[key].identity

    def _load(self, recipe: Recipe) -> tuple[Identity, str]:
        if recipe.key not in self.models:
            factory = pickle.loads(recipe.factory)
            model = LocalModel(factory, recipe.weights, recipe.trust_pickle, self._device, recipe.wanted)
            if recipe.pushed:
                model.offer(recipe.pushed, take=True)
            if recipe.sha256 not in ("", model.identity.sha256):
                raise WeightsError(
                    f"The model server has restarted, and the weights of {model.name} have changed since the "
                    f"run began. Put back {model.identity.source or 'what its factory loads'}, and resume."
                )
            self.models[recipe.key] = model
            if model.independent_rows:
                self._batchers[recipe.key] = DynamicBatcher(model.name, partial(self._infer, recipe.key))
        elif recipe.pushed:  # a restarted runner may have loaded the original weights first
            self.models[recipe.key].offer(recipe.pushed, take=True)
        return self.models[recipe.key].identity, self._device

    def _model(self, key: str) -> LocalModel:
        if key not in self.models:
            raise UnknownModel(key)
        return self.models[key]


def _settle(job: _Job, function: Callable[..., object]) -> None:
    try:
        job.answer.set_result(function(*job.arguments))
    except Exception as error:
        job.answer.set_exception(error)
