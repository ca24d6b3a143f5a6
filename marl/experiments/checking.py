"""Trying an experiment's env on one runner, without training."""

from pathlib import Path

from marl.config.experiment import Experiment, check_experiment
from marl.envs.checker import Findings
from marl.errors import ConfigError
from marl.experiments.planning import plan_experiment
from marl.experiments.scoring import NO_TRAINING
from marl.experiments.training import algorithm_config, running_briefly
from marl.sampling import video


def check_env(experiment: Experiment) -> tuple[str, Findings]:
    """The team, and what random play found. The algorithm is built too, since it may refuse a space."""
    plan_experiment(experiment)
    values = experiment.to_json()
    values.update(NO_TRAINING)
    values["num_env_runners"] = min(
        values["num_env_runners"], 1 if values["address"] else 0
    )  # no Ray unless it must
    values["devices"]["runners"] = values["devices"]["runners"] and values["devices"]["runners"][:1]
    with running_briefly(algorithm_config(check_experiment(experiment.name, values))) as algorithm:
        (findings,) = algorithm.env_runner_group.foreach_env_runner("examine")
        return algorithm.team.describe(), findings


def save_picture(findings: Findings, path: Path) -> None:
    content, path = video.packed(findings.picture), path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --picture.") from None
