"""Trains the tasks of benchmarks/suite/ over seeds, and writes a table and the learning curves.

    python benchmarks/suite.py                                   # every task
    python benchmarks/suite.py 'smax-*' spread-qmix --paper      # beside the published algorithm
    python benchmarks/suite.py spread-qmix --variant plain td_lambda=0 layer_norm=false
    python benchmarks/suite.py examples/resq.yaml foraging-qmix  # any file or preset

The same command goes on where it stopped. A kept run counts only if its settings are those asked for now.
"""

import argparse
import json
import re
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from kept_runs import KeptRun, stop_on_signals, stopping

from marl.config.experiment import Experiment, load_experiment
from marl.config.layers import presets
from marl.devices.inventory import usable_cpus
from marl.errors import ConfigError, MarlError
from marl.files import replace_file
from marl.reports.reading import Variant, find_runs
from marl.runs.checkpoint import Checkpoint

TASKS = {path.stem: path for path in sorted(Path(__file__).with_name("suite").glob("*.yaml"))}
OUT = Path("runs/benchmarks")
RETURN, SUMMED, WON = "return", "summed return", "win rate"


class Scoring(NamedTuple):
    """What is reported for an env, and of how many final episodes, unless its experiment says."""

    score: str = RETURN
    episodes: int = 500


# By the start of `env`. The scores are those that papers report. Where episodes are long, there are fewer.
SCORING = {
    "gymnasium_robotics": Scoring(episodes=32),
    "lbforaging": Scoring(SUMMED),
    "overcooked": Scoring(episodes=32),
    "pettingzoo.butterfly": Scoring(episodes=32),
    "rware": Scoring(SUMMED, 64),
    "smax": Scoring(WON),
}


@dataclass
class Row:
    """A variant of a task, over seeds. It has no runs if its settings were refused."""

    task: str
    variant: str
    runs: list[KeptRun] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    with_random: bool = True  # whether random play is scored too

    @cached_property
    def metrics(self) -> Variant:
        """Its finished runs, as reports read them. Each has its score while training as a column."""
        variant = Variant(self.variant, find_runs([run.path for run in self.finished]))
        kept = {run.path.resolve(): run for run in self.finished}
        for each in variant.runs:
            score = scoring_of(kept[each.path].experiment).score
            if (column := each.columns.get("metrics/won" if score == WON else "episode_return")) is not None:
                each.columns["score"] = column * scale_of(kept[each.path])
        return variant

    @property
    def finished(self) -> list[KeptRun]:
        """Its runs that have a score."""
        return [run for run in self.runs if run.is_finished]

    @property
    def random_score(self) -> float | None:
        """Random play's score, which is measured with one of the runs."""
        return next((score_of(run, run.random_play) for run in self.finished if run.random_play), None)


def scoring_of(experiment: Experiment) -> Scoring:
    """How an experiment's env is scored."""
    return next((SCORING[start] for start in SCORING if experiment.settings.env.startswith(start)), Scoring())


def scale_of(run: KeptRun) -> int:
    """The factor from a run's return to its score. By default a return is the mean over the agents."""
    is_mean = run.experiment.settings.team_reward == "mean"
    return (
        len(Checkpoint(run.path).team.agents) if is_mean and scoring_of(run.experiment).score == SUMMED else 1
    )


def score_of(run: KeptRun, played: dict[str, Any] | None = None) -> float:
    """The score of a run's final evaluation, or of what else was `played` on its env."""
    played = played or run.scores
    if scoring_of(run.experiment).score == WON:
        return played["metrics"].get("won", 0.0)  # it is missing if every episode failed
    return played["episode_return"] * scale_of(run)


def row_of(
    source: str, variant: str, overrides: list[str], seeds: list[int], out: Path, as_published: bool = False
) -> Row | None:
    """The runs of a file or a preset. None if there is no published preset for its algorithm."""
    row = Row(Path(source).stem, variant)
    try:
        experiment = load_experiment(source, overrides)
        if experiment.run.stop.never:
            raise ConfigError("It needs a `stop`.")
        if as_published:
            if (source := f"{experiment.algorithm}-paper") not in presets():
                return None
            overrides = [f"{key}={json.dumps(value)}" for key, value in experiment.given.items()]
        if not experiment.run.final_evaluation_episodes:
            overrides = [*overrides, f"final_evaluation_episodes={scoring_of(experiment).episodes}"]
        row.runs = [KeptRun(source, overrides, seed, out / row.task / variant) for seed in seeds]
    except ConfigError as error:
        row.problems.append(str(error))
        print(f"{row.task}, {variant}: {error}", flush=True)
    return row


def train(rows: list[Row], jobs: int) -> None:
    """Finishes the rows' runs, `jobs` at a time: every row's first seed, then its second, and so on."""

    def finish(row: Row, run: KeptRun) -> None:
        def say(text: str) -> None:
            print(f"{row.task}, {row.variant}, seed {run.seed}: {text}\n", end="", flush=True)

        if stopping.is_set():
            return
        try:
            run.finish(row.with_random and run is row.runs[0] and row.random_score is None, say)
            say(f"{scoring_of(run.experiment).score} {score_of(run):.4g}, {cpu_minutes(run)} CPU minutes")
        except (MarlError, OSError) as error:
            row.problems.append(f"Seed {run.seed}: {error}")
            say(str(error))

    waiting = sorted(((row, run) for row in rows for run in row.runs), key=lambda pair: pair[1].seed)
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda pair: finish(*pair), waiting))


def cpu_minutes(run: KeptRun) -> str:
    """A run's CPU time. It is only a lower bound if the run ever went on unwatched."""
    is_whole = run.sittings and all(each["watched"] for each in run.sittings)
    return f"{'' if is_whole else '≥'}{sum(each['cpu_s'] for each in run.sittings) / 60:.1f}"


def cells_of(row: Row) -> list[str]:
    """A row of the table."""
    if not (finished := row.finished):
        return [row.task, row.variant, *[""] * 3, "none finished", *[""] * 4]
    experiment = finished[0].experiment
    score, stop = scoring_of(experiment).score, experiment.run.stop

    def shown(value: float) -> str:
        return f"{value:.1%}" if score == WON else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    mean = shown(statistics.mean(map(score_of, finished)))
    return [
        row.task,
        row.variant,
        f"{stop.env_steps:,}" if stop.env_steps else f"{stop.seconds:g} s",
        score,
        ", ".join(str(run.seed) for run in row.runs),
        "; ".join(shown(score_of(run)) if run.is_finished else "-" for run in row.runs),
        mean if len(finished) == len(row.runs) else f"{mean} ({len(finished)} of {len(row.runs)})",
        "" if row.random_score is None else shown(row.random_score),
        "; ".join(cpu_minutes(run) if run.is_finished else "-" for run in row.runs),
        ", ".join(dict.fromkeys(each["commit"] for run in finished for each in run.sittings)),
    ]


def draw(rows: list[Row], file: Path) -> bool:
    """Draws one task's learning curves, beside random play. Returns whether it has any."""
    import matplotlib

    from marl.reports import figures
    from marl.reports.statistics import curve

    variants = [row.metrics for row in rows]
    if not (curves := [found for each in variants if (found := curve(each, "score"))]):
        return False
    label = f"{scoring_of(rows[0].finished[0].experiment).score} while training"
    with matplotlib.rc_context(figures.STYLE):
        figure = figures.learning_curves(label, curves, [each.label for each in variants])
        figure.axes[0].set_title(rows[0].task, y=1)
        if (random := rows[0].random_score) is not None:
            figure.axes[0].axhline(random, color="gray", linestyle="--")
        figure.savefig(file, dpi=120)
    return True


def markdown_table(head: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *lines])


def results_lock(out: Path) -> FileLock:
    """Held while results are written, since calls for other tasks may end at the same moment."""
    out.mkdir(parents=True, exist_ok=True)
    return FileLock(out / "results.lock")


def write_results(rows: list[Row], out: Path) -> str:
    """Writes results.md and each task's curves. Returns the table and its notes."""
    head = ["Task", "Variant", "Env steps", "Score", "Seeds", "By seed", "Mean", "Random play"]
    head += ["CPU minutes", "Commit"]
    notes, pictures = [], []
    for task in dict.fromkeys(row.task for row in rows):
        own = [row for row in rows if row.task == task]
        for row in own:
            doubts = row.metrics.doubts if row.finished else []
            outdated = [run.differences for run in row.runs if run.differences and not run.path.exists()]
            notes += [f"- {task}, {row.variant}: {note}" for note in [*row.problems, *outdated, *doubts]]
        if draw([row for row in own if row.finished], out / f"{task}.png"):
            pictures.append(f"![{task}]({task}.png)")
    text = "\n".join([markdown_table(head, list(map(cells_of, rows))), "", *notes]).strip()
    replace_file(out / "results.md", "\n\n".join([text, *pictures]) + "\n")
    return text


def run_options(description: str, seeds: list[int], out: Path) -> argparse.ArgumentParser:
    """A parser with the options of any command that trains rows."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--seeds", type=int, nargs="+", default=seeds)
    add("--jobs", type=int, default=int(usable_cpus()), help="runs at a time. Default: one for each core")
    add("--no-train", action="store_true", help="only write the results of what is finished")
    add("--out", type=Path, default=out)
    return parser


def checked_options(
    parser: argparse.ArgumentParser, arguments: list[str] | None, tasks: dict[str, Path]
) -> argparse.Namespace:
    """The command line, in which names and patterns of `tasks` have become their files."""
    listed = "names, patterns or experiment files. Default: all of\n" + "\n".join(tasks)
    parser.add_argument("tasks", nargs="*", default=["*"], help=listed)
    options = parser.parse_args(arguments)
    asked = options.tasks
    matches = ([str(tasks[name]) for name in tasks if fnmatch(name, text)] or [text] for text in asked)
    options.tasks = list(dict.fromkeys(task for found in matches for task in found))
    options.seeds = list(dict.fromkeys(options.seeds))
    if len({Path(task).stem for task in options.tasks}) < len(options.tasks):
        parser.error("two of the tasks have the same name, and would share a folder")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def parse(arguments: list[str] | None) -> argparse.Namespace:
    """The suite's command line, with its variants as a dict."""
    parser = run_options(__doc__, [11, 12, 13], OUT)
    add = parser.add_argument
    add("--paper", action="store_true", help="also run the algorithm's -paper preset, if it has one")
    add(
        "--variant",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "KEY=VALUE"),
        help="also run this",
    )
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every run")
    options = checked_options(parser, arguments, TASKS)
    names = ["default", "paper", *(name for name, *_ in options.variant)]
    if len(set(names)) < len(names) or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        parser.error("each --variant begins with a name of its own, as in --variant slow lr=1e-4")
    options.variants = {"default": []} | {name: overrides for name, *overrides in options.variant}
    return options


def exit_status(rows: list[Row]) -> int:
    """1 if any run failed or was refused, and 130 after an interrupt."""
    return 130 if stopping.is_set() else int(any(row.problems for row in rows))


def main(arguments: list[str] | None = None) -> int:
    options, rows = parse(arguments), []
    for task in options.tasks:
        for name, overrides in options.variants.items():
            rows.append(row_of(task, name, [*options.set, *overrides], options.seeds, options.out))
        if options.paper:
            rows.append(row_of(task, "paper", options.set, options.seeds, options.out, as_published=True))
    rows = list(filter(None, rows))
    if not options.no_train:
        train(rows, options.jobs)
    with results_lock(options.out):
        print(f"\n{write_results(rows, options.out)}\n\nWrote {options.out / 'results.md'}")
    return exit_status(rows)


if __name__ == "__main__":
    with stop_on_signals():
        sys.exit(main())
