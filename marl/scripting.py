"""`marl.train`: the `marl train` command, for a script or a notebook."""

import json
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from marl import activity
from marl.cli.progress import train_showing_progress
from marl.config.experiment import check_experiment, load_experiment
from marl.config.layers import Override
from marl.config.own_code import importable_name
from marl.errors import ConfigError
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
    experiment: str | os.PathLike[str] | Mapping[str, object] | None = None,
    *overrides: str,
    out: str | os.PathLike[str] | None = None,
    **settings: object,
) -> Run:
    """Trains a preset, a file or a dict of settings as `marl train` does, and returns the run.

    `overrides` are `KEY=VALUE` texts, as on the command line, and keywords are settings too. With `algorithm`
    and `env` among them, no `experiment` is needed. `out` is the run folder; the default is new, in `runs/`.
    An interrupt or a failure saves a checkpoint, and is then raised.
    """
    if wrong := [each for each in overrides if not isinstance(each, str | Mapping)]:
        raise ConfigError(f'Give each override as its own "KEY=VALUE" argument, not as {wrong[0]!r}.')
    changes: list[Override] = [_as_in_a_file(each) for each in (*overrides, settings)]
    with activity.announcing("stdout"):
        if experiment is None or isinstance(experiment, Mapping):
            checked = check_experiment("run", {}, [_as_in_a_file(experiment or {}), *changes])
        else:
            checked = load_experiment(os.fspath(experiment), changes)
        plan_experiment(checked)
        with closing(RunFolder.create(checked.to_json(), Path(out or new_name(checked.name)))) as folder:
            train_showing_progress(folder, checked)
    return Run(folder.path)


def _as_in_a_file(value: object, key: str = "") -> Any:
    """A setting as config.yaml can hold it: arrays as lists, paths as text, and code by its name."""
    if isinstance(value, Mapping):
        return {
            _as_in_a_file(name, key): _as_in_a_file(each, f"{key}.{name}".lstrip("."))
            for name, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_as_in_a_file(each, key) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    # The env would get the name, and not the code.
    if callable(value) and "env_config" not in key.split(".") and (name := importable_name(value)):
        return name
    cure = "Give plain data, or code that can be imported from a module."
    if key == "env" or "env_config" in key.split("."):
        cure = 'Call marl.register_env("scene", lambda config: ...) to build the env, and give env="scene".'
    raise ConfigError(f"{key} cannot be {value!r}, since the run's config.yaml must hold it. {cure}")
