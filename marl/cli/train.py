from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from marl.cli.arguments import Local, Overrides, Source
from marl.cli.display import Progress
from marl.cli.exits import exit_status, summary
from marl.errors import ConfigError

if TYPE_CHECKING:
    from marl.experiments.experiment import Experiment
    from marl.experiments.resuming import Resumption
    from marl.experiments.run_folder import RunFolder


def train(
    experiment: Source,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run folder. Default: a new one in runs/.")
    ] = None,
    local: Local = False,
) -> None:
    """Train an experiment, and write a run folder."""
    from marl.experiments.experiment import load_experiment
    from marl.experiments.planning import plan_experiment
    from marl.experiments.run_folder import RunFolder

    with exit_status():
        checked = load_experiment(experiment, [*(overrides or []), *["local=true"] * local])
        plan_experiment(checked)
        folder = RunFolder.create(checked, out)
    train_into(folder, checked)


def train_into(folder: "RunFolder", checked: "Experiment", resumption: "Resumption | None" = None) -> None:
    from marl.experiments import training

    progress = Progress()
    endless = "" if any(checked.run.stop.to_json().values()) else ", until Ctrl-C (there is no `stop`)"
    with exit_status(unwrapped=checked.settings.local, logged=True):
        progress.say(f"Training {checked.algorithm} on {checked.settings.env}, into {folder.path}{endless}")
        try:
            scores = training.train(checked, folder, progress, resumption)
        except KeyboardInterrupt:
            folder.log_event("interrupted", "The run was interrupted.")
            raise
        except Exception as error:
            if isinstance(error, ConfigError) and resumption:
                raise
            if isinstance(error, ConfigError) and not folder.has_results:
                folder.discard()
            else:
                folder.log_event("failed", summary(error))
                error.add_note(f"The traceback is in {folder.log_error(error)}.")
            raise
        progress.say(f"Done. The run is in {folder.path}")
        if scores:
            progress.scored(scores)
