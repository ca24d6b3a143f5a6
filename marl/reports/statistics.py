"""Interquartile means with bootstrap intervals (Agarwal et al. 2021), of scores and of curves."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from marl.reports.reading import Run, Variant

RESAMPLES, POINTS = 2000, 100
TRIMMED = 0.25  # the share of the runs that an interquartile mean drops at each end
FINAL_SHARE = 0.1  # of a run's env steps


class Estimate(NamedTuple):
    """An interquartile mean and its 95% interval."""

    iqm: np.ndarray
    low: np.ndarray  # NaN for a lone run
    high: np.ndarray


class Score(NamedTuple):
    """A variant's result on one metric, at the end of training or in an evaluation."""

    variant: str
    source: str
    metric: str
    values: list[float]  # one a run
    estimate: Estimate


class Curve(NamedTuple):
    """A variant's estimate of one metric, over env steps."""

    variant: str
    runs: int
    env_steps: np.ndarray
    estimate: Estimate


def estimate(values: np.ndarray) -> Estimate:
    """The interquartile mean over runs, the first axis, with a 95% percentile bootstrap interval."""
    count = len(values)
    # Older SciPy trims a NaN away as if it were the highest score.
    iqm = np.where(np.isnan(values).any(0), np.nan, stats.trim_mean(values, TRIMMED))
    if count < 2:
        return Estimate(iqm, iqm * np.nan, iqm * np.nan)
    # Sorted draws from sorted values are sorted resamples. `stats.bootstrap` would sort each of a curve's
    # points anew for every resample, which takes several times as long.
    draws = np.sort(np.random.default_rng(0).integers(count, size=(RESAMPLES, count)))
    cut = int(TRIMMED * count)
    resampled = np.sort(values, axis=0)[draws[:, cut : count - cut]].mean(1)
    interval = np.percentile(resampled, [2.5, 97.5], axis=0)
    return Estimate(iqm, *np.where(np.isnan(iqm), np.nan, interval))


def curve_keys(runs: Sequence[Run]) -> list[str]:
    """The keys of `metrics.jsonl` that get a curve."""
    keys = dict.fromkeys(key for run in runs for key in run.columns)
    groups = [key for key in keys if key.startswith("group_returns/")]
    wanted = ["episode_return" if "episode_return" in keys else "reward_per_step"]
    if len(groups) > 1:
        wanted += groups
    wanted += ["rating", "curriculum_stage"]
    others = [key for key in keys if key.startswith(("evaluation/", "metrics/", "custom/"))]
    if len(groups) == 1:
        others = [key for key in others if not key.startswith("evaluation/group_returns/")]
    return [key for key in wanted if key in keys] + others


def curve(variant: Variant, key: str) -> Curve | None:
    """A curve over the steps that all the runs cover, so that no run silently drops out of it."""
    series = [each for run in variant.runs if (each := run.series(key)).size]
    if not series:
        return None
    first, last = max(steps[0] for steps, _ in series), min(steps[-1] for steps, _ in series)
    if first > last:
        return None
    grid = np.unique(np.linspace(first, last, POINTS).round())
    values = np.array([np.interp(grid, *each) for each in series])
    return Curve(variant.label, len(series), grid, estimate(values))


def scores(variant: Variant, keys: Sequence[str]) -> Iterator[Score]:
    """A variant's scores at the end of training, in the final evaluation, and of each baseline."""
    found: dict[tuple[str, str], list[float]] = {}
    for run in variant.runs:
        for key in keys:
            steps, values = run.series(key)
            if len(steps):
                final = values[steps >= (1 - FINAL_SHARE) * steps[-1]]
                found.setdefault(("end of training", key), []).append(float(final.mean()))
        players = {"final evaluation": run.evaluation}
        players |= {f"baseline {name}": each for name, each in run.evaluation.get("baselines", {}).items()}
        for source, player in players.items():
            metrics = {f"metrics/{name}": value for name, value in player.get("metrics", {}).items()}
            for key, value in {"episode_return": player.get("episode_return"), **metrics}.items():
                if isinstance(value, int | float):
                    found.setdefault((source, key), []).append(value)
    for (source, key), each in found.items():
        yield Score(variant.label, source, key, each, estimate(np.array(each, float)))
