"""The score by which a run's `best` checkpoint is chosen."""

import math

from marl.config.run_settings import BestBy
from marl.errors import ConfigError, nearest
from marl.runs.metrics_log import numbers
from marl.runs.results import MetricsRow

BY_RETURN = "max episode_return"  # also of checkpoints that do not say


class Ranking:
    """Scores lines of `metrics.jsonl`, so that higher is better."""

    def __init__(self, best_by: BestBy | None, evaluates: bool, self_play: bool, stages: int) -> None:
        self._by = best_by or BestBy(metric="rating" if self_play else "episode_return")
        self._evaluates, self._last_stage = evaluates and self._by.metric != "rating", max(stages - 1, 0)
        self.name = f"{self._by.mode} {self._by.metric}"
        self.saves_each_best = self._evaluates or best_by is not None
        self._has_scored = False

    def score(self, row: MetricsRow) -> float:
        """NaN for a line that cannot be ranked. Refuses a metric that episodes have ended without."""
        if "evaluation" not in row if self._evaluates else row.get("curriculum_stage", 0) < self._last_stage:
            return math.nan
        found, metric = dict(numbers(row)), self._by.metric
        places = ["", "metrics/", "custom/"]
        if self._evaluates:
            places[:0] = ["evaluation/", "evaluation/metrics/", "custom/evaluation/"]
        scored = row["evaluation"] if self._evaluates else row
        if not math.isfinite(scored["episode_return"]):  # no episode has ended
            return math.nan
        for place in places:
            if (value := found.get(place + metric)) is not None:
                self._has_scored = True
                return value if self._by.mode == "max" else -value
        if self._has_scored:
            return math.nan
        known = ["episode_return", *row["metrics"], *row.get("custom", ())]
        raise ConfigError(
            f"best_by.metric: no episode has reported {metric!r}.{nearest(metric, known)} "
            f"There are: {', '.join(known)}."
        )
