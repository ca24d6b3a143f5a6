"""Takes out the defaults' main additions to the published algorithms in turn, and tabulates the cost.

    python benchmarks/ablations.py                    # every task of benchmarks/ablations/
    python benchmarks/ablations.py '*-mappo'
    python benchmarks/ablations.py benchmarks/suite/overcooked-mappo.yaml --only advantage_floor=0

Like suite.py, the same command goes on where it stopped.
"""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
from filelock import FileLock
from kept_runs import stop_on_signals
from scipy.stats import sem
from suite import Row, exit_status, markdown_table, read, row_of, train, write_results

from marl.config.experiment import load_experiment
from marl.devices.inventory import usable_cpus
from marl.files import replace_file

TASKS = sorted(Path(__file__).with_name("ablations").glob("*.yaml"))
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
    "mappo": ["advantage_floor=0", "min_critic_width=0", "normalize_values=false", *OF_ALL],
    "masac": ["n_step=1", "entropy_in_target=true", *OF_REPLAY, *OF_ALL],
}


def mean_while_training(curves: list[np.ndarray]) -> str:
    """The area under learning curves `[2, points]`, as a mean score, with its standard error over seeds.

    A short run's final score says less: it misses how soon the run learned, and is noisier.
    """
    areas = [np.trapezoid(scores, steps) / np.ptp(steps) for steps, scores in curves]
    return f"{np.mean(areas):.3g} ± {sem(areas):.2g}"


def cell_of(row: Row) -> str:
    """Empty until all the row's runs have finished. A standard error needs two."""
    is_whole = len(row.finished) == len(row.runs) > 1
    return mean_while_training([run.series("score") for run in read(row).runs]) if is_whole else ""


def table_of(tasks: dict[str, dict[str, Row]]) -> str:
    """One algorithm's table, with a column for each task and a row for each setting."""
    settings = next(iter(tasks.values()))
    lines = [[f"`{name}`", *(cell_of(rows[name]) for rows in tasks.values())] for name in settings]
    return markdown_table(["Setting", *(Path(task).stem for task in tasks)], lines)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("tasks", nargs="*", default=["*"], help="names, patterns or experiment files")
    add("--only", nargs="+", metavar="KEY=VALUE", help="the ablations. Default: all of the algorithm's")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3])
    add("--jobs", type=int, default=int(usable_cpus()), help="runs at a time. Default: one for each core")
    add("--no-train", action="store_true", help="only write the results of what is finished")
    add("--out", type=Path, default=Path("runs/ablations"))
    options = parser.parse_args(arguments)

    by_algorithm: dict[str, dict[str, dict[str, Row]]] = {}
    for pattern in options.tasks:
        for task in [str(path) for path in TASKS if fnmatch(path.stem, pattern)] or [pattern]:
            algorithm = load_experiment(task, []).algorithm
            if not (options.only or algorithm in ABLATIONS):
                parser.error(f"{task} trains {algorithm}, which has no list of ablations. Give --only.")
            variants = {"default": []} | {each: [each] for each in options.only or ABLATIONS[algorithm]}
            by_algorithm.setdefault(algorithm, {})[task] = {
                name: row_of(task, name, overrides, options.seeds, options.out)
                for name, overrides in variants.items()
            }
    rows = [row for tasks in by_algorithm.values() for own in tasks.values() for row in own.values()]
    for row in rows:
        row.with_random = row.variant == "default"  # the others have the same env
    if not options.no_train:
        train(rows, options.jobs)
    tables = "\n\n".join(map(table_of, by_algorithm.values()))
    options.out.mkdir(parents=True, exist_ok=True)
    with FileLock(options.out / "results.lock"):  # calls for other tasks may end at the same moment
        write_results(rows, options.out)
        replace_file(options.out / "ablations.md", f"{tables}\n")
    print(f"\n{tables}\n\nWrote {options.out / 'ablations.md'}. results.md beside it has the final scores.")
    return exit_status(rows)


if __name__ == "__main__":
    stop_on_signals()
    sys.exit(main())
