"""Trying an experiment's env on one runner, without training."""

from dataclasses import replace
from pathlib import Path

from marl.config.experiment import Experiment
from marl.envs.checker import Findings
from marl.errors import ConfigError
from marl.experiments.planning import plan_experiment
from marl.experiments.scoring import NO_LEARNERS
from marl.experiments.training import algorithm_config, running_briefly
from marl.sampling import video


def check_env(experiment: Experiment) -> tuple[str, Findings]:
    """The team, and what random play found. The algorithm is built too, since it may refuse a space."""
    plan_experiment(experiment)
    settings, pins = experiment.settings, experiment.settings.devices.runners
    one_runner = {
        "num_env_runners": min(settings.num_env_runners, 1) if settings.address else 0,  # Ray only if needed
        "devices": settings.devices.model_copy(update={"runners": None if pins is None else pins[:1]}),
    }
    settings = settings.model_copy(update=NO_LEARNERS | one_runner)
    with running_briefly(algorithm_config(replace(experiment, settings=settings))) as algorithm:
        (findings,) = algorithm.env_runner_group.foreach_env_runner("examine")
        return algorithm.team.describe(), findings


def save_picture(findings: Findings, path: Path) -> None:
    """Writes what the env drew, as a PNG."""
    content, path = video.packed(findings.picture), path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --picture.") from None
