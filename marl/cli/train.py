from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from marl.cli.arguments import Local, Overrides, Source, Verbose, with_local
from marl.cli.exits import exit_status, logging_crashes

if TYPE_CHECKING:
    from marl.config.experiment import Experiment
    from marl.experiments.resuming import Resumption
    from marl.runs.folder import RunFolder


def train(
    experiment: Source,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run folder. Default: a new one in runs/.")
    ] = None,
    local: Local = False,
    verbose: Verbose = False,
) -> None:
    """Train an experiment, and write a run folder."""
    from marl.config.experiment import load_experiment
    from marl.experiments.planning import plan_experiment
    from marl.runs.folder import RunFolder, new_name

    with exit_status():
        checked = load_experiment(experiment, with_local(overrides, local))
        plan_experiment(checked)
        folder = RunFolder.create(checked.to_json(), out or new_name(checked.name))
    train_into(folder, checked)


def train_into(folder: "RunFolder", checked: "Experiment", resumption: "Resumption | None" = None) -> None:
    """Trains into an open run folder, shows the progress, and closes the folder."""
    from marl.cli.progress import train_showing_progress

    with exit_status(unwrapped=checked.settings.local, logged=True), closing(folder):
        train_showing_progress(folder, checked, resumption, logging_crashes(folder.path / "logs/crash.log"))
