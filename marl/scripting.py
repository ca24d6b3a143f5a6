"""`marl.train`: the `marl train` command, for a script or a notebook."""

import json
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from marl import activity
from marl.cli.progress import train_showing_progress
from marl.config.experiment import check_experiment, load_experiment
from marl.config.layers import Override
from marl.experiments.planning import plan_experiment
from marl.files import Json, read_lines
from marl.runs.folder import RunFolder, new_name


@dataclass(frozen=True)
class Run:
    """A run folder. It serves wherever a path does, as in `marl.load_policy(run)`.

    Attributes:
        path: The folder.
    """

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def metrics(self) -> list[Json]:
        """The lines of `metrics.jsonl`, one an iteration. `pandas.json_normalize` makes them a table."""
        return list(read_lines(Path(self.path, "metrics.jsonl")))

    @property
    def evaluation(self) -> Json | None:
        """The scores of `final_evaluation_episodes`, or None if the run has none."""
        file = Path(self.path, "evaluation.json")
        return json.loads(file.read_bytes()) if file.exists() else None


def train(
    experiment: str | os.PathLike[str] | None = None,
    *overrides: str,
    out: str | os.PathLike[str] | None = None,
    **settings: object,
) -> Run:
    """Trains a preset or an experiment file as `marl train` does, shows the progress, and returns the run.

    `overrides` are `KEY=VALUE` texts, as on the command line, and keywords are settings too. With `algorithm`
    and `env` among them, no `experiment` is needed. `out` is the run folder; the default is new, in `runs/`.
    An interrupt or a failure saves a checkpoint, and is then raised.
    """
    changes: list[Override] = [*overrides, settings]
    with activity.announcing("stdout"):
        if experiment is None:
            checked = check_experiment("run", {}, changes)
        else:
            checked = load_experiment(os.fspath(experiment), changes)
        plan_experiment(checked)
        with closing(RunFolder.create(checked.to_json(), Path(out or new_name(checked.name)))) as folder:
            train_showing_progress(folder, checked)
    return Run(folder.path)
