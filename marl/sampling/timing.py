"""Where an iteration's time goes. docs/speed.md defines the parts."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from marl.perception.clock import in_models

SAMPLING = ("simulator", "perception", "policy", "transfer")
PARTS = (*SAMPLING, "learner", "idle")


class Laps:
    """A runner's time on one rollout."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(SAMPLING, 0.0)
        self._last, self._cpu, self._models = time.perf_counter(), time.process_time(), in_models.seconds

    def end(self, part: str) -> None:
        """Adds the time since the last call to this part."""
        now = time.perf_counter()
        self._seconds[part] += now - self._last
        self._last = now

    def totals(self) -> dict[str, float]:
        """The seconds of each part, and of CPU time."""
        in_envs = self._seconds["simulator"]
        seeing = min(in_models.seconds - self._models, in_envs)
        cpu = time.process_time() - self._cpu
        return self._seconds | {"simulator": in_envs - seeing, "perception": seeing, "cpu": cpu}


class TimeSplit:
    """An iteration's wall-clock time, as the average runner spent it."""

    def __init__(self) -> None:
        self._seconds, self._start = dict.fromkeys((*PARTS, "cpu"), 0.0), time.perf_counter()

    @property
    def cpu_seconds(self) -> float:
        """The average runner's CPU time while it sampled."""
        return self._seconds["cpu"]

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """A context whose duration is added to this part."""
        start = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - start

    def add_round(
        self, runners: Sequence[Mapping[str, float]], side_by_side: int, wall_s: float, learning_s: float
    ) -> None:
        """Adds a sampling call that took `wall_s`, with any learning. `side_by_side` is 0 in one process."""
        for spent in runners:
            for part, seconds in spent.items():
                self._seconds[part] += seconds / max(side_by_side, 1)
        busy = [sum(spent[part] for part in SAMPLING) for spent in runners]
        sampling_s = max(busy) if side_by_side else sum(busy)
        waited_s = max(learning_s - sampling_s, 0) if side_by_side else learning_s
        self._seconds["learner"] += waited_s
        if len(runners) >= side_by_side:  # else the rest was spent on a fault
            self._seconds["transfer"] += max(wall_s - sampling_s - waited_s, 0)

    def seconds(self) -> dict[str, float]:
        """The seconds of each part so far. What is unaccounted for is `idle`."""
        known = {part: self._seconds[part] for part in PARTS}
        return known | {"idle": max(time.perf_counter() - self._start - sum(known.values()), 0.0)}
