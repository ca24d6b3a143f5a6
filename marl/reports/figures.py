"""The report's figures. Their text is never parsed as TeX, since users choose the names."""

import io
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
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
# Mostly Okabe and Ito's colour-blind palette.
COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555", "#8c6d31"]
LONGEST_NAME = 60
WIDTH = 6.4  # inches


def learning_curves(key: str, curves: Sequence[Curve], labels: Sequence[str]) -> Figure:
    """One metric's curves. `labels` are all the variants', so that each keeps its look in every figure."""
    # Fixed margins, since automatic layout takes longer than the drawing, and there may be hundreds.
    figure = Figure((WIDTH, height := 3.2 + 0.2 * len(curves)))
    axes = figure.subplots()
    figure.subplots_adjust(0.9 / WIDTH, (0.62 + 0.19 * len(curves)) / height, 0.98, 1 - 0.22 / height)
    styles = itertools.cycle(itertools.product(["-", "--", ":", "-."], COLORS))
    looks = dict(zip(labels, styles, strict=False))
    lines = []
    for curve in curves:
        (dashes, color), (iqm, low, high) = looks[curve.variant], curve.estimate
        lines += axes.plot(curve.env_steps, iqm, dashes, color=color, marker="o" if len(iqm) == 1 else None)
        axes.fill_between(curve.env_steps, low, high, color=color, alpha=0.18, linewidth=0)
    axes.set(xlabel="env steps", ylabel=_short(key.removeprefix("metrics/")))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    # Explicit positions, even for the empty title, or matplotlib measures every tick label.
    axes.xaxis.set_label_coords(0.5, -0.28 / (axes.get_position().height * height))
    axes.yaxis.set_label_coords(-0.13, 0.5)
    axes.set_title("", y=1)
    axes.grid(alpha=0.25)
    names = [f"{_short(each.variant)} ({each.runs} run{'s' if each.runs > 1 else ''})" for each in curves]
    _legend(figure, lines, names, 1)
    return figure


def time_split(splits: Mapping[str, Mapping[str, float]]) -> Figure:
    """A stacked bar of each variant's shares of time."""
    figure, axes = _figure(1.1 + 0.3 * len(splits))
    parts = list(dict.fromkeys(part for split in splits.values() for part in split))
    left = np.zeros(len(splits))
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
    """Each run's events, along its env steps."""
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
    """The env steps at each of a run's events, interpolated from the clock."""
    times, steps = run.series("env_steps", along="time")
    when = [event.get("time", 0) for event in run.events]
    return np.interp(when, times, steps, left=0) if len(times) else np.zeros(len(when))


def shares_of_time(variant: Variant) -> dict[str, float]:
    """Each part's share of the time that a variant's runs took."""
    spent: dict[str, float] = defaultdict(float)
    for run in variant.runs:
        for key in filter(lambda key: key.startswith("time_split/"), run.columns):
            spent[key.removeprefix("time_split/")] += float(np.nansum(run.columns[key]))
    return {part: seconds / (sum(spent.values()) or 1) for part, seconds in spent.items()}


def saved(draw: Callable[[], Figure]) -> dict[str, bytes]:
    """Draws a figure in the report's style, and returns the content of its `pdf` and `svg` files."""
    files = {"pdf": io.BytesIO(), "svg": io.BytesIO()}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has more fonts
        figure = draw()
        for kind, file in files.items():
            figure.savefig(file, format=kind)
    return {kind: file.getvalue() for kind, file in files.items()}


def _figure(height: float) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, height), layout="constrained")
    return figure, figure.subplots()


def _legend(figure: Figure, handles: list[Any], labels: list[str], columns: int) -> None:
    """The texts are set afterwards, since matplotlib would drop those that begin with an underscore."""
    blanks = ["x"] * len(labels)
    place: Any = "outside lower center" if figure.get_layout_engine() else "lower center"
    legend = figure.legend(handles, blanks, loc=place, ncols=columns, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _short(name: str) -> str:
    name = "".join(each if each.isprintable() else "\ufffd" for each in name)
    if len(name) <= LONGEST_NAME + 10:
        return name
    return f"{name[: LONGEST_NAME // 2]}...{name[-LONGEST_NAME // 2 :]}"
