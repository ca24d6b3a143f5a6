"""The report's figures. No text in them is read as mathematics."""

import io
import itertools
import logging
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from marl.reports.reading import Run, Variant
from marl.reports.statistics import Curve

STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # as publishers ask
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
COLORS = [
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
    "#56b4e9",
    "#555555",
    "#8c6d31",
]  # Okabe and Ito's, mostly
LONGEST_NAME = 60


def learning_curves(key: str, curves: Sequence[Curve], labels: Sequence[str]) -> Figure:
    """`labels` are all the variants', so that each keeps its look in every figure."""
    figure, axes = _figure(3.2 + 0.2 * len(curves))
    looks = dict(
        zip(labels, itertools.cycle(itertools.product(["-", "--", ":", "-."], COLORS)), strict=False)
    )
    lines = []
    for curve in curves:
        (dashes, color), (iqm, low, high) = looks[curve.variant], curve.estimate
        lines += axes.plot(curve.env_steps, iqm, dashes, color=color, marker="o" if len(iqm) == 1 else None)
        axes.fill_between(curve.env_steps, low, high, color=color, alpha=0.18, linewidth=0)
    axes.set(xlabel="env steps", ylabel=_short(key.removeprefix("metrics/")))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    _legend(
        figure,
        lines,
        [f"{_short(each.variant)} ({each.runs} run{'s' * (each.runs > 1)})" for each in curves],
        1,
    )
    return figure


def time_split(splits: Mapping[str, Mapping[str, float]]) -> Figure:
    figure, axes = _figure(1.1 + 0.3 * len(splits))
    parts, left = (
        list(dict.fromkeys(part for split in splits.values() for part in split)),
        np.zeros(len(splits)),
    )
    bars = []
    for part, color in zip(parts, itertools.cycle(COLORS), strict=False):
        shares = [split.get(part, 0) for split in splits.values()]
        bars.append(axes.barh(range(len(splits)), shares, left=left, color=color))
        left = left + shares
    axes.set_yticks(range(len(splits)), list(map(_short, splits)))
    axes.set(xlim=(0, 1), ylim=(len(splits) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure, bars, parts, len(parts))
    return figure


def timeline(runs: Sequence[Run]) -> Figure:
    figure, axes = _figure(1.5 + 0.3 * len(runs))
    marks = defaultdict(list)
    for row, run in enumerate(runs):
        axes.plot([0, run.env_steps], [row, row], color="#cccccc", zorder=0)
        for event, steps in zip(run.events, steps_of_events(run), strict=True):
            marks[str(event.get("kind"))].append((steps, row))
    looks = itertools.cycle(zip(COLORS, "ox^sv+D*", strict=True))
    points = [
        axes.scatter(*zip(*each, strict=True), color=c, marker=m)
        for each, (c, m) in zip(marks.values(), looks, strict=False)
    ]
    axes.set_yticks(range(len(runs)), [_short(run.name) for run in runs])
    axes.set(xlabel="env steps", ylim=(len(runs) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _legend(figure, points, list(marks), 4)
    return figure


def steps_of_events(run: Run) -> np.ndarray:
    times, steps = run.series("env_steps", along="time")
    when = [event.get("time", 0) for event in run.events]
    return np.interp(when, times, steps, left=0) if len(times) else np.zeros(len(when))


def shares_of_time(variant: Variant) -> dict[str, float]:
    spent: dict[str, float] = defaultdict(float)
    for row in [row for run in variant.runs for row in run.rows]:
        for key in filter(lambda key: key.startswith("time_split/"), row):
            spent[key.removeprefix("time_split/")] += row[key]
    return {part: seconds / (sum(spent.values()) or 1) for part, seconds in spent.items()}


def saved(figure: Figure, kind: str) -> bytes:
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has more fonts
        figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()


def _figure(height: float) -> tuple[Figure, Any]:
    figure = Figure((6.4, height), layout="constrained")
    return figure, figure.subplots()


def _legend(figure: Figure, handles: list[Any], labels: list[str], columns: int) -> None:
    """The texts are set afterwards, since matplotlib would drop those that begin with an underscore."""
    legend = figure.legend(
        handles, ["x"] * len(labels), loc="outside lower center", ncols=columns, frameon=False
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _short(name: str) -> str:
    name = "".join(each if each.isprintable() else "\ufffd" for each in name)
    return (
        name
        if len(name) <= LONGEST_NAME + 10
        else f"{name[: LONGEST_NAME // 2]}...{name[-LONGEST_NAME // 2 :]}"
    )
