"""Formats placements and evaluation scores as plain text."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from marl.devices.report import Placement
from marl.runs.results import CrossPlay, Interval, Match, MetricsRow, Score, Scores, caution_of

# Reported by running processes, but absent from a plan.
COUNTED: tuple[Literal["simulators", "models"], ...] = ("simulators", "models")


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows as indented text, in aligned columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, map(str, row), widths)) for row in rows)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def placement_text(placement: Placement) -> str:
    """A table of a run's processes and their devices, either as planned or as running."""
    available, processes = placement["available"], placement["processes"]
    unit = "simulated GPUs; tensors stay on the CPU" if placement["simulated_gpus"] else "GPUs"
    reported = [key for key in COUNTED if key in processes[0]]
    rows: list[list[object]] = [["process", "GPU share", "GPUs", "devices", "envs", *reported]]
    for process in processes:
        name = process["role"] if process["role"] == "trainer" else f"{process['role']} {process['index']}"
        gpus = process["cuda_visible_devices"] or "none"
        gpus += "".join(f" ({gpu['name']})" for gpu in process.get("gpus", [])[:1] if gpu["name"])
        devices = ", ".join(f"{use} {device}" for use, device in process["devices"].items()) or "-"
        counts = [process["envs"], *(len(process[key]) for key in reported)]
        share = f"{process['gpu_share']:g}"
        if process["role"] == "model server":
            share += " (its runners')"
        rows.append([name, share, gpus, devices, *counts])
    mode = ", in local mode" if placement["local"] else ""
    return f"Placement{mode}, on {available['cpus']:g} CPUs and {available['gpus']} {unit}:\n{table(rows)}"


def scores_text(scores: Scores) -> str:
    """Tables of the mean scores of the policy and each baseline, and of their paired differences."""
    rivals = dict(scores["baselines"])
    if "stand_in" in scores:
        rivals["policy on the stand-in"] = scores["stand_in"]
    name = "policy" if scores["acting"] == "greedy" else "policy (sampling)"
    if "other_way" in scores:
        rivals["if sampling" if scores["acting"] == "greedy" else "if greedy"] = scores["other_way"]
    players: dict[str, Score] = {name: scores, **rivals}
    names = list(figures_of(scores))
    rows: list[list[object]] = [["", "episode_return", *names]]
    for player, score in players.items():
        values = [score["episode_return"], *(figures_of(score).get(name) for name in names)]
        rows.append([player, *map(number, values)])
    note = " (simulated GPUs)" if scores.get("simulated_gpus") else ""
    text = f"Means over {scores['episodes']} unseen episodes{note}:\n{table(_columns(rows))}"
    for player, score in players.items():
        if caution := caution_of(score):
            text += f"\nOf the episodes of {player}, {caution}."
    others = {name: score["policy_minus_this"] for name, score in rivals.items() if name != "policy"}
    if not others:
        return text
    keys = ["episode_return", *scores["metrics"]]
    rows = [["", *keys]]
    rows += [[name, *(_interval(each.get(key)) for key in keys)] for name, each in others.items()]
    title = "Policy minus baseline, paired by episode, with 95% intervals"
    return f"{text}\n{title}:\n{table(_columns(rows))}"


def match_text(match: Match) -> str:
    """A table of each group's wins, draws, losses and returns against the opponent."""
    rows: list[list[object]] = [["as", "won", "drawn", "lost", "return", "opponents'", "margin"]]
    for group, seat in match["seats"].items():
        returns = map(number, (seat["episode_return"], seat["opponents_return"]))
        rows.append([group, seat["won"], seat["drawn"], seat["lost"], *returns, _interval(seat["margin"])])
    text = f"Against {match['against']}, {match['episodes']} unseen episodes per side, with 95% intervals:"
    alike = [group for group, seat in match["seats"].items() if not seat["varied"] and match["episodes"] > 1]
    warning = f"\nAs {' and '.join(alike)}, every result was equal. Greedy play may be repeating one game."
    cautions = [
        f"\nAs {group}, {said}." for group, seat in match["seats"].items() if (said := caution_of(seat))
    ]
    return f"{text}\n{table(rows)}{warning if alike else ''}{''.join(cautions)}"


def cross_play_text(found: CrossPlay) -> str:
    """A table of each pair of runs' return as one team, and the means with the same and with other runs."""
    count, cells = len(found["table"]), found["table"]
    rows: list[list[object]] = [["", *range(1, count + 1)]]
    rows += [[place, *(_interval(each["interval"]) for each in row)] for place, row in enumerate(cells, 1)]
    pairs = list(itertools.product(range(count), repeat=2))
    same, mixed = (
        fmean(cells[r][c]["episode_return"] for r, c in pairs if (r == c) == own) for own in (True, False)
    )
    lines = [
        f"Mean returns over {found['episodes']} unseen episodes, with 95% intervals. The row's run plays "
        f"{', '.join(found['row_agents'])}, and the column's {', '.join(found['column_agents'])}:",
        table(rows),
        *(
            f"{n}: {name} ({way})"
            for n, (name, way) in enumerate(zip(found["checkpoints"], found["acting"], strict=True), 1)
        ),
        f"With its own teammates: {number(same)}. With another run's: {number(mixed)}.",
        *(f"Of runs {r + 1} and {c + 1}, {said}." for r, c in pairs if (said := caution_of(cells[r][c]))),
    ]
    return "\n".join(lines)


def figures_of(score: Score | MetricsRow) -> dict[str, float]:
    """The env's metrics, plus each group's return if there is more than one group."""
    groups = score["group_returns"]
    return {**(groups if len(groups) > 1 else {}), **score["metrics"]}


def _columns(rows: Sequence[Sequence[object]]) -> list[Sequence[object]]:
    return list(zip(*rows, strict=True))


def _interval(difference: Interval | None) -> str:
    if difference is None or difference["high"] is None:
        return number(difference["mean"] if difference else None)
    return f"{difference['mean']:+.3g} +/- {difference['high'] - difference['mean']:.2g}"


def number(value: float | None) -> str:
    """Formats a number for a table. None and NaN become a dash."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.1f}" if abs(value) >= 20 else f"{value:.3f}"
