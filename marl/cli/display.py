"""What the commands print. Plain lines, so that logs read well and a debugger's prompt is left alone."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

PROGRESS_EVERY_S = 5
PROGRESS_FIGURES = 4  # metrics.jsonl has them all


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)


def placement_text(placement: Mapping[str, Any]) -> str:
    """For a plan, or for what the processes reported."""
    available, processes = placement["available"], placement["processes"]
    gpus = "simulated GPUs; tensors stay on the CPU" if placement["simulated_gpus"] else "GPUs"
    reported = [key for key in ("simulators", "models") if key in processes[0]]
    rows: list[list[object]] = [["process", "GPU share", "cards", "devices", "envs", *reported]]
    for process in processes:
        name = process["role"] if process["role"] == "trainer" else f"{process['role']} {process['index']}"
        cards = process["cuda_visible_devices"] or "none"
        cards += "".join(f" ({gpu['name']})" for gpu in process.get("gpus", [])[:1] if gpu["name"])
        devices = ", ".join(f"{use} {device}" for use, device in process["devices"].items()) or "-"
        counts = [process["envs"], *(len(process[key]) for key in reported)]
        share = f"{process['gpu_share']:g}" + " (its runners')" * (process["role"] == "model server")
        rows.append([name, share, cards, devices, *counts])
    mode = ", in local mode" if placement["local"] else ""
    return f"Placement{mode}, on {available['cpus']:g} CPUs and {available['gpus']} {gpus}:\n{table(rows)}"


def scores_text(scores: Mapping[str, Any]) -> str:
    players = {"policy": scores, **scores["baselines"]}
    if "stand_in" in scores:
        players["policy on the stand-in"] = scores["stand_in"]
    names = list(_figures(scores))
    rows: list[list[object]] = [["", "episode_return", *names]]
    for player, score in players.items():
        values = [score["episode_return"], *(_figures(score).get(name) for name in names)]
        rows.append([player, *map(_number, values)])
    note = " (simulated GPUs)" if scores.get("simulated_gpus") else ""
    text = f"Means over {scores['episodes']} unseen episodes{note}:\n{table(_turned(rows))}"
    others = {name: score["policy_minus_this"] for name, score in players.items() if name != "policy"}
    if not others:
        return text
    rows = [["", "episode_return", *scores["metrics"]]]
    rows += [[name, *(_interval(each.get(key)) for key in rows[0][1:])] for name, each in others.items()]
    return f"{text}\nThe policy minus each, episode by episode, with 95% intervals:\n{table(_turned(rows))}"


class Progress:
    def __init__(self) -> None:
        self._shown_at = -math.inf
        self._held: Mapping[str, Any] | None = None

    def started(self, placement: Mapping[str, Any], team: str) -> None:
        self.say(f"{placement_text(placement)}\nGroups: {team}")

    def progressed(self, row: Mapping[str, Any]) -> None:
        self._held = row
        if "evaluation" in row or time.monotonic() - self._shown_at >= PROGRESS_EVERY_S:
            self._show()

    def scored(self, scores: Mapping[str, Any]) -> None:
        self.say(scores_text(scores))

    def say(self, text: str) -> None:
        self._show()
        print(text, flush=True)

    def _show(self) -> None:
        row, self._held = self._held, None
        if row is None:
            return
        self._shown_at = time.monotonic()
        figures = {"return": row["episode_return"], **dict(list(_figures(row).items())[:PROGRESS_FIGURES])}
        if not row["episodes"]:
            figures["reward per step"] = row["reward_per_step"]
        if "evaluation" in row:
            figures["evaluation return"] = row["evaluation"]["episode_return"]
        steps, seconds = row["env_steps"], row["seconds"]
        pace = f"{seconds:6.0f} s  {steps:>10,} steps  {steps / max(seconds, 1e-3):>6,.0f}/s"
        print(pace, *(f"{name} {_number(value)}" for name, value in figures.items()), sep="  ", flush=True)


def _figures(score: Mapping[str, Any]) -> dict[str, float]:
    """The env's metrics, and each group's return where there are several."""
    groups = score["group_returns"]
    return {**(groups if len(groups) > 1 else {}), **score["metrics"]}


def _turned(rows: Sequence[Sequence[object]]) -> list[Sequence[object]]:
    return list(zip(*rows, strict=True))


def _interval(difference: Mapping[str, Any] | None) -> str:
    if difference is None or difference["high"] is None:
        return _number(difference["mean"] if difference else None)
    return f"{difference['mean']:+.3g} +/- {difference['high'] - difference['mean']:.2g}"


def _number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.1f}" if abs(value) >= 20 else f"{value:.3f}"
