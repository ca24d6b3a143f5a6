"""Takes out the defaults' main additions to the published algorithms in turn, and tabulates the cost.

    python benchmarks/ablations.py                    # every task of benchmarks/ablations/
    python benchmarks/ablations.py '*-mappo'
    python benchmarks/ablations.py benchmarks/suite/overcooked-mappo.yaml --only advantage_floor=0

Like suite.py, the same command goes on where it stopped.
"""

import sys
from pathlib import Path

import numpy as np
import suite
from kept_runs import stop_on_signals
from scipy.stats import sem
from suite import Row

from marl.config.experiment import load_experiment
from marl.files import replace_file

TASKS = {path.stem: path for path in sorted(Path(__file__).with_name("ablations").glob("*.yaml"))}
OF_ALL = ["layer_norm=false", "normalize_observations=false", "normalize_rewards=false"]
OF_REPLAY = ["center_values=false", "weight_averaging=0"]
OF_Q_LEARNING = [
    "td_lambda=0",
    "correct_traces=false",
    "advantage_learning=0",
    "truncation_shrinkage=0",
    "temperature=0",
]
ABLATIONS = {
    "qmix": [*OF_Q_LEARNING, "mixer_skip=false", *OF_REPLAY, *OF_ALL],
    "dqn": [*OF_Q_LEARNING, *OF_REPLAY, *OF_ALL],
    "mappo": ["advantage_floor=0", "min_critic_width=0", "normalize_values=false", *OF_ALL],
    "masac": ["n_step=1", "entropy_in_target=true", *OF_REPLAY, *OF_ALL],
}


def mean_while_training(curves: list[np.ndarray]) -> str:
    """The area under learning curves `[2, points]`, as a mean score, with its standard error over seeds.

    A short run's final score says less: it misses how soon the run learned, and is noisier.
    """
    areas = [
        np.trapezoid(scores, steps) / np.ptp(steps) if len(steps) > 1 else scores[0]
        for steps, scores in curves
    ]
    return f"{np.mean(areas):.3g} ± {sem(areas):.2g}"


def cell_of(row: Row) -> str:
    """Empty until all the row's runs have finished. A standard error needs two."""
    is_whole = len(row.finished) == len(row.runs) > 1
    return mean_while_training([run.series("score") for run in row.metrics.runs]) if is_whole else ""


def table_of(tasks: dict[str, dict[str, Row]]) -> str:
    """One algorithm's table, with a column for each task and a row for each setting."""
    settings = next(iter(tasks.values()))
    lines = [[f"`{name}`", *(cell_of(rows[name]) for rows in tasks.values())] for name in settings]
    return suite.markdown_table(["Setting", *(Path(task).stem for task in tasks)], lines)


def main(arguments: list[str] | None = None) -> int:
    parser = suite.run_options(__doc__, [1, 2, 3], Path("runs/ablations"))
    parser.add_argument("--only", nargs="+", metavar="KEY=VALUE", help="the ablations. Default: all")
    options = suite.checked_options(parser, arguments, TASKS)

    by_algorithm: dict[str, dict[str, dict[str, Row]]] = {}
    for task in options.tasks:
        algorithm = load_experiment(task, []).algorithm
        if not (options.only or algorithm in ABLATIONS):
            parser.error(f"{task} trains {algorithm}, which has no list of ablations. Give --only.")
        variants = {"default": []} | {each: [each] for each in options.only or ABLATIONS[algorithm]}
        by_algorithm.setdefault(algorithm, {})[task] = {
            name: suite.row_of(task, name, overrides, options.seeds, options.out)
            for name, overrides in variants.items()
        }
    rows = [row for tasks in by_algorithm.values() for own in tasks.values() for row in own.values()]
    for row in rows:
        row.with_random = row.variant == "default"  # the others have the same env
    if not options.no_train:
        suite.train(rows, options.jobs)
    tables = "\n\n".join(map(table_of, by_algorithm.values()))
    with suite.results_lock(options.out):
        suite.write_results(rows, options.out)
        replace_file(options.out / "ablations.md", f"{tables}\n")
    print(f"\n{tables}\n\nWrote {options.out / 'ablations.md'}. results.md beside it has the final scores.")
    return suite.exit_status(rows)


if __name__ == "__main__":
    with stop_on_signals():
        sys.exit(main())
