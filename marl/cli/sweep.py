from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from marl.cli.arguments import Overrides, Source, Verbose
from marl.cli.exits import exit_status
from marl.errors import ConfigError, MarlError

if TYPE_CHECKING:
    from marl.experiments.sweeps.folder import SweepFolder


def sweep(
    experiment: Source,
    overrides: Overrides = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values to try for a setting. Can be repeated."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Seeds per combination.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The sweep folder; resumed if it exists. Default: new in runs/."),
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Run a grid or a hyperparameter search over several seeds."""
    from marl.config.experiment import load_experiment
    from marl.experiments.sweeps.folder import SweepFolder
    from marl.runs.folder import new_name

    with exit_status():
        changes: dict[str, object] = {"grid": _grid(grid)} if grid else {}
        if seeds:
            changes["seeds"] = seeds
        overrides = overrides or []
        checked = load_experiment(experiment, [*overrides, {"sweep": changes}])
        folder = SweepFolder(out or new_name(f"{checked.name}-sweep"), checked)
        for key in (each.partition("=")[0] for each in overrides):
            if key in folder.sweep.grid or key in folder.sweep.search:
                raise ConfigError(f"{key} is both set and swept. To fix its value, use --grid {key}=VALUE.")
    sweep_into(folder)


def sweep_into(folder: "SweepFolder") -> None:
    """Runs a sweep's waiting trials, and shows their progress and their ranking."""
    from marl.cli.progress import SweepProgress
    from marl.experiments.sweeps.running import run_sweep

    with exit_status(), closing(SweepProgress(folder.path, folder.sweep.metric)) as progress:
        try:
            run_sweep(folder, progress.show)
        except KeyboardInterrupt:
            progress.say(f"To continue: marl resume {progress.quoted_path}")
            raise
        progress.finish(folder.trials, folder.sweep.mode)
        if failed := [trial for trial in folder.trials if trial.status == "failed"]:
            causes = "".join(f"\n{trial.name}: {trial.problem}" for trial in failed[:3])
            raise MarlError(
                f"{len(failed)} of {len(folder.trials)} trials. `marl resume` retries them.{causes}"
            )


def _grid(options: list[str]) -> dict[str, object]:
    from marl.config.files import read_value

    grid = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not equals or (key := key.strip()) in grid:
            raise ConfigError(f"--grid {option}: give each key once, with its values, as in lr=0.001,0.003.")
        grid[key] = read_value(f"[{text}]", f"--grid {key}")
    return grid
