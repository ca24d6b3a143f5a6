"""The score by which a run's `best` checkpoint is chosen."""

import math

from marl.config.run_settings import BestBy
from marl.errors import ConfigError, nearest
from marl.runs.metrics_log import numbers
from marl.runs.results import MetricsRow

BY_RETURN = "max episode_return"  # also of checkpoints that do not say
LATE_PREFIXES = ("metrics/", "custom/")  # a name with one is waited for


class Ranking:
    """Scores lines of `metrics.jsonl`, so that higher is better."""

    def __init__(self, best_by: BestBy | None, evaluates: bool, self_play: bool, stages: int) -> None:
        self._by = best_by or BestBy(metric="rating" if self_play else "episode_return")
        self._evaluates, self._last_stage = evaluates and self._by.metric != "rating", max(stages - 1, 0)
        self.name = f"{self._by.mode} {self._by.metric}"
        self.saves_each_best = self._evaluates or best_by is not None
        self._places = ["", "metrics/", "custom/"]  # where in a line the metric may stand
        if self._evaluates:
            self._places = ["evaluation/", "evaluation/metrics/", "custom/evaluation/", "", "custom/"]
        self.may_be_missing = self._by.metric.startswith(LATE_PREFIXES)

    def score(self, row: MetricsRow) -> float:
        """NaN for a line that cannot be ranked. Refuses a metric that the first episodes end without."""
        if "evaluation" not in row if self._evaluates else row.get("curriculum_stage", 0) < self._last_stage:
            return math.nan
        scored, metric = row["evaluation"] if self._evaluates else row, self._by.metric
        if not math.isfinite(scored["episode_return"]):  # no episode has ended
            return math.nan
        found = dict(numbers({**row, "metrics": {}} if self._evaluates else row))
        for place in self._places:
            if (value := found.get(place + metric)) is not None:
                # Kept to, so that a training figure never competes with an evaluation's.
                self._places, self.may_be_missing = [place], True
                return value if self._by.mode == "max" else -value
        if self.may_be_missing:
            return math.nan
        logged = [key.removeprefix("custom/") for key in found if key.startswith("custom/")]
        known = ["episode_return", *scored["metrics"], *logged]
        raise ConfigError(
            f"best_by.metric: no episode has reported {metric!r}.{nearest(metric, known)} There are: "
            f"{', '.join(known)}. If the env reports it only later, write metrics/{metric}."
        )
