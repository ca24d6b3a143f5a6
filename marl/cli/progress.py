"""Progress output: a live table on a terminal, or plain lines when stdout is redirected."""

import math
import shlex
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from marl import activity
from marl.cli.display import figures_of, number, placement_text, scores_text, table
from marl.config.experiment import Experiment
from marl.devices.report import Placement
from marl.experiments import training
from marl.experiments.resuming import Resumption
from marl.experiments.sweeps.folder import Trial
from marl.experiments.training import Display
from marl.runs.folder import RunFolder
from marl.runs.results import MetricsRow, Scores

EVERY_S = 5  # seconds between progress lines
FIGURES = 4  # how many env metrics to show; metrics.jsonl has them all
LIVE_ROWS = 8


class Screen(Display):
    """Prints to stdout, with a live table on a terminal. `plain` turns the table off, for debuggers."""

    def __init__(self, plain: bool = False) -> None:
        self._console = Console()
        self._live: Live | None = None
        self.is_live = not plain and sys.stdout.isatty() and not self._console.is_dumb_terminal

    def draw(self, rows: Sequence[Sequence[object]]) -> None:
        """Redraws the live table. The first row is the header."""
        grid = Table(box=None)
        for column, title in enumerate(rows[0]):  # as Text, so that no name is taken for markup
            grid.add_column(Text(str(title)), justify="right" if column else "left", no_wrap=True)
        for row in rows[1:]:
            grid.add_row(*(Text(str(cell)) for cell in row))
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False)
            self._live.start()
        self._live.update(grid, refresh=True)
        activity.shown()

    def say(self, text: str) -> None:
        self.close()
        print(text, flush=True)
        activity.shown()

    def close(self) -> None:
        """Ends the live table, and leaves it on the screen."""
        live, self._live = self._live, None
        if live is not None:
            live.stop()


class Progress(Screen):
    """Shows a run's iterations."""

    def __init__(self, plain: bool = False) -> None:
        super().__init__(plain)
        self._shown_at = -math.inf
        self._held: MetricsRow | None = None
        self._earlier: deque[dict[str, str]] = deque(maxlen=LIVE_ROWS)

    def started(self, placement: Placement, team: str) -> None:
        self._earlier.clear()
        self.say(f"{placement_text(placement)}\nGroups: {team}")
        activity.begin("Running the first iteration")

    def progressed(self, row: MetricsRow) -> None:
        activity.begin(f"Training on from {row['env_steps']:,} steps")
        due = "evaluation" in row or time.monotonic() - self._shown_at >= EVERY_S
        if due:
            self._shown_at = time.monotonic()
        if not self.is_live:
            self._held = row
            self._print_held(due)
            return
        rows = [*self._earlier, _cells(row)]
        titles = list(dict.fromkeys(title for each in reversed(rows) for title in each))
        self.draw([titles, *([each.get(title, "") for title in titles] for each in rows)])
        if due:
            self._earlier.append(rows[-1])

    def scored(self, scores: Scores) -> None:
        self.say(scores_text(scores))

    def say(self, text: str) -> None:
        self._print_held(True)
        super().say(text)

    def _print_held(self, due: bool) -> None:
        if due and self._held is not None:
            cells, self._held = _cells(self._held), None
            pace = f"{cells.pop('seconds'):>6} s  {cells.pop('steps'):>10} steps  {cells.pop('steps/s'):>6}/s"
            print(pace, *(f"{name} {cell}" for name, cell in cells.items()), sep="  ", flush=True)
            activity.shown()


class SweepProgress(Screen):
    """Shows a sweep's trials."""

    def __init__(self, path: Path, metric: str) -> None:
        super().__init__()
        self.quoted_path, self._metric = shlex.quote(str(path)), metric
        self._statuses: dict[str, str] | None = None

    def show(self, trials: Sequence[Trial]) -> None:
        """Redraws the table of trials or, without a terminal, prints those whose status has changed."""
        if self._statuses is None:
            self.say(f"Writing the sweep to {self.quoted_path}")
            self._statuses = {trial.name: trial.status for trial in trials}
        running = [f"{each.name} at {each.env_steps:,} steps" for each in trials if each.status == "running"]
        over = f"{sum(each.is_over for each in trials)} of {len(trials)} trials are over"
        activity.begin(f"{over}. Running: {', '.join(running[:LIVE_ROWS])}" if running else over)
        if self.is_live:
            busiest = sorted(trials, key=lambda trial: (trial.status != "running", trial.status == "waiting"))
            statuses = Counter(trial.status for trial in trials)
            counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
            rows = [[t.name, t.status, f"{t.env_steps:,}", number(t.score)] for t in busiest[: 2 * LIVE_ROWS]]
            self.draw([[counts, "status", "steps", self._metric], *rows])
            return
        for trial in trials:
            if self._statuses.get(trial.name, "waiting") != trial.status:
                self._statuses[trial.name] = trial.status
                line = f"{trial.name}: {trial.status}"
                if trial.is_over:
                    line += f", {trial.env_steps:,} steps, {self._metric} {number(trial.score)}"
                self.say(f"{line}. {trial.problem.partition(chr(10))[0]}".rstrip())

    def finish(self, trials: Sequence[Trial], mode: str) -> None:
        """Prints each combination of settings, ranked by its mean score over seeds."""
        by_point = defaultdict(list)
        for trial in trials:
            if trial.score is not None and trial.is_over:
                point = " ".join(f"{key}={value}" for key, value in trial.point.items())
                by_point[point or "as given"].append(trial)
        means = {point: sum(t.score or 0 for t in each) / len(each) for point, each in by_point.items()}
        rows: list[list[object]] = [["", f"last {self._metric}", "runs", "stopped early"]]
        for point in sorted(means, key=means.__getitem__, reverse=mode == "max"):
            early = sum(trial.status == "stopped early" for trial in by_point[point])
            rows.append([point, number(means[point]), len(by_point[point]), early])
        found = table(rows) if means else f"No trial reported {self._metric!r}. See sweep.metric."
        self.say(f"{found}\nFor curves and intervals: marl report {self.quoted_path}")


def train_showing_progress(
    folder: RunFolder,
    checked: Experiment,
    resumption: Resumption | None = None,
    around: AbstractContextManager[object] | None = None,
) -> None:
    """Trains into an open run folder, inside the context `around`, and prints the progress."""
    settings = checked.settings
    is_endless = checked.run.stop.never and not settings.is_offline
    endless = ", until Ctrl-C (there is no `stop`)" if is_endless else ""
    source = ", ".join(settings.input) if settings.is_offline else settings.env
    with closing(Progress(plain=settings.local)) as progress:
        progress.say(f"Training {checked.algorithm} on {source}, into {folder.path}{endless}")
        activity.begin("Starting the runners and their envs")
        with training.noting_failure(folder, resumed=resumption is not None), around or nullcontext():
            training.train(checked, folder, progress, resumption)
        progress.say(f"Done. The run is in {folder.path}")


def _cells(row: MetricsRow) -> dict[str, str]:
    figures = {"return": row["episode_return"], **dict(list(figures_of(row).items())[:FIGURES])}
    if "rating" in row:
        figures["rating"] = row["rating"]
    if not row["env_steps"]:  # it learns from `input`
        losses = [each["total_loss"] for each in row["learners"].values() if "total_loss" in each]
        figures = {"loss": sum(losses)}
    elif not row["episodes"]:
        figures["reward per step"] = row["reward_per_step"]
    if "evaluation" in row:
        figures["evaluation return"] = row["evaluation"]["episode_return"]
    steps, seconds = row["env_steps"], row["seconds"]
    speed = steps / max(seconds, 1e-3)
    pace = {"seconds": f"{seconds:.0f}", "steps": f"{steps:,}", "steps/s": f"{speed:,.0f}"}
    if not steps:
        pace["updates"] = f"{row.get('input_updates', 0):,}"
    if "curriculum_stage" in row:
        pace["stage"] = str(row["curriculum_stage"])
    return pace | {name: number(value) for name, value in figures.items() if name not in pace}
