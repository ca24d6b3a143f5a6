"""Starts an experiment's trainer. This imports torch, and RLlib only if the user's code needs it."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import marl.algorithms
from marl.cluster.process_setup import launch_folders
from marl.cluster.shipping import Folders
from marl.config.experiment import Experiment
from marl.config.own_code import add_to_path, find_algorithm
from marl.envs.registry import find_callable
from marl.errors import ConfigError
from marl.processes.signals import uninterrupted

if TYPE_CHECKING:
    from marl.rllib.config import TeamConfig
    from marl.training.trainer import Trainer


@contextmanager
def running(experiment: Experiment, folder: Path, in_evaluation: bool = False) -> Iterator["Trainer"]:
    """The experiment's trainer, which logs to `folder` and is stopped on the way out."""
    name, run = experiment.algorithm, experiment.run
    if ":" in name or run.callbacks or run.learner_class:  # such code may use any of RLlib's hooks
        config = algorithm_config(experiment)
        config._log_dir, config.in_evaluation = str(folder), in_evaluation
        algorithm = config.build_algo()
        trainer, stop = algorithm.trainer, algorithm.stop
    else:
        from marl.algorithms.parts import BUILT_IN
        from marl.training.deployment import Recipe
        from marl.training.trainer import Trainer

        folders = Folders(launch_folders()[0], run.import_folders)
        trainer = Trainer(Recipe(name, BUILT_IN[name]), experiment.settings, folder, folders, in_evaluation)
        stop = trainer.stop
    try:
        yield trainer
    finally:
        with uninterrupted():  # a second Ctrl-C must not cut short the closing of simulators
            stop()


@contextmanager
def running_briefly(experiment: Experiment, in_evaluation: bool = False) -> Iterator["Trainer"]:
    """A trainer with no run folder. Its logs are kept only after a failure, whose message names them."""
    logs = Path(tempfile.mkdtemp(prefix="marl-"))
    with running(experiment, logs, in_evaluation) as trainer:
        yield trainer
    shutil.rmtree(logs)


def algorithm_config(experiment: Experiment) -> "TeamConfig":
    """The experiment as an RLlib config, with its callbacks and learner class."""
    name, run = experiment.algorithm, experiment.run
    kind = find_algorithm(name, run.import_folders) if ":" in name else getattr(marl.algorithms, name.upper())
    config = kind.get_default_config()
    config._import_folders = run.import_folders
    add_to_path(run.import_folders)
    if run.callbacks:
        config.callbacks([_subclass(each, "callbacks", config.callbacks_class) for each in run.callbacks])
    if run.learner_class:
        config.learners(learner_class=_subclass(run.learner_class, "learner_class", config.parts.learner))
    return config.with_settings(experiment.settings)


def _subclass(source: str, key: str, base: type) -> type:
    found = find_callable(source, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{key}: {source} must be a subclass of {base.__name__}.")
    return found
