"""Where an iteration's time goes. docs/speed.md defines the parts."""

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from marl.perception.clock import in_models
from marl.runs.results import CpuUse

SAMPLING = ("simulator", "perception", "policy", "transfer")
PARTS = (*SAMPLING, "learner", "idle")
CPU = ("cpu", "cpu_wait")  # the time on a core, and in the queue for one


class RolloutClock:
    """A runner's time on one rollout. `tasks` are the kernel's ids of its envs' threads and processes."""

    def __init__(self, tasks: Sequence[int]) -> None:
        self.seconds = dict.fromkeys(SAMPLING, 0.0)  # the sampler adds to these
        self._scheduled, self._cpu, self._models = _scheduled(tasks), time.process_time(), in_models.seconds

    def totals(self, tasks: Sequence[int] = ()) -> dict[str, float]:
        """The seconds of each part, and of CPU time. The next rollout's begin now, with these `tasks`."""
        scheduled, cpu_now, models = _scheduled(tasks), time.process_time(), in_models.seconds
        in_envs = self.seconds["simulator"]
        seeing, cpu, waited = min(models - self._models, in_envs), cpu_now - self._cpu, 0.0
        for task, (ran, queued) in scheduled.items():
            before = self._scheduled.get(task, (ran, queued))
            cpu, waited = cpu + ran - before[0], waited + queued - before[1]
        totals = self.seconds | {"simulator": in_envs - seeing, "perception": seeing}
        self.seconds, self._scheduled = dict.fromkeys(SAMPLING, 0.0), scheduled
        self._cpu, self._models = cpu_now, models
        return totals | {"cpu": cpu, "cpu_wait": waited}


def _scheduled(tasks: Sequence[int]) -> dict[int, tuple[float, float]]:
    """For this thread and each task: the seconds it has run, if in another process, and waited for a core."""
    found = {}
    for task in {threading.get_native_id(), *tasks}:
        with suppress(OSError), open(f"/proc/{task}/schedstat", "rb", buffering=0) as file:
            ran, queued, _ = (int(each) / 1e9 for each in file.read(100).split())
            found[task] = (0.0 if os.path.exists(f"/proc/self/task/{task}") else ran), queued
    return found


class TimeSplit:
    """An iteration's wall-clock time, as the average runner spent it."""

    def __init__(self) -> None:
        self._seconds, self._start = dict.fromkeys((*PARTS, *CPU), 0.0), time.perf_counter()
        self._learning_s = 0.0  # beside sampling

    def cpu_use(self) -> CpuUse:
        """The average runner's time on a core, and waiting for one, while it sampled."""
        return {"cpu_seconds": self._seconds["cpu"], "cpu_wait_seconds": self._seconds["cpu_wait"]}

    def add_share(self, spent: Mapping[str, float], share: float) -> None:
        """Adds the time of an async runner that holds this share of the run's envs."""
        for part, seconds in spent.items():
            self._seconds[part] += share * seconds

    def add_learning(self, seconds: float) -> None:
        """Adds an update's time beside async sampling. It counts only as far as envs were paused."""
        self._learning_s += seconds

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
        unknown = max(time.perf_counter() - self._start - sum(known.values()), 0.0)
        held_back = min(unknown, self._learning_s)
        return known | {"learner": known["learner"] + held_back, "idle": unknown - held_back}
