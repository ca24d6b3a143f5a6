"""Trying an experiment's env on one runner, without training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from marl import activity
from marl.cluster.process_setup import cluster_address
from marl.config.experiment import Experiment
from marl.envs import video
from marl.envs.checker import Findings
from marl.envs.probe import Probe
from marl.errors import ConfigError
from marl.experiments.launching import running, running_briefly
from marl.experiments.planning import plan_experiment
from marl.experiments.scoring import NO_LEARNERS
from marl.files import local_path

if TYPE_CHECKING:
    from marl.training.perception import PerceptionReport

THREADS = "`env_stepping: threads`"


def check_env(experiment: Experiment) -> tuple[str, Findings, "PerceptionReport | None"]:
    """Describes the team, and checks the env and any `perception` by random play.

    The algorithm may refuse a space too.
    """
    plan_experiment(experiment)
    settings, pins = experiment.settings, experiment.settings.devices.runners
    on_cluster = bool(cluster_address(settings.address))
    one_runner = {
        "num_env_runners": min(settings.num_env_runners, 1) if on_cluster else 0,  # Ray only if needed
        "devices": settings.devices.model_copy(update={"runners": None if pins is None else pins[:1]}),
        "env_stepping": settings.stepping,
        "sampling": "lockstep",
        "max_weights_lag": None,
    }
    settings = settings.model_copy(update=NO_LEARNERS | one_runner)
    activity.begin("Trying the env in a process of its own")
    probe, warnings = _probe(replace(experiment, settings=settings)), []
    if probe and probe.conflict and settings.stepping != "processes":
        warnings = [
            "As it is set up, two envs in a runner would spoil each other. Set `env_stepping: processes`."
        ]
        settings = settings.model_copy(update={"env_stepping": "processes"})
    activity.begin("Starting the envs")
    with running_briefly(replace(experiment, settings=settings)) as trainer:
        trainer.announce_learning()
        activity.begin("Playing the env with random actions")
        (findings,) = trainer.runners.each(methodcaller("examine"))
        findings.warnings[:0] = warnings
        if settings.env_python:
            findings.stepping = "`env_stepping: processes`, since it runs on another interpreter."
        elif probe:
            findings.stepping = probe.advice()
        if findings.stepping and THREADS not in findings.stepping:  # the probe knows what threads would spoil
            findings.warnings = [each for each in findings.warnings if THREADS not in each]
        (seen,) = trainer.runners.each(methodcaller("perception_report"))
        return trainer.team.describe(), findings, seen


def _probe(experiment: Experiment) -> Probe | None:
    """Tries one env in its own process. None if that is not needed, or fails: the check then says why."""
    settings = experiment.settings
    if (
        settings.env in ("active-pose", "godot", "overcooked", "smax", "unity", "vmas")
        or settings.env_python
        or settings.env_shard_size
        or settings.local
    ):
        return None
    alone: dict[str, object] = {"env_stepping": "processes", "num_envs_per_env_runner": 1, "max_restarts": 0}
    if settings.perception:  # the probe plays the env alone
        alone |= {"perception": None, "resize_images": None}
    experiment = replace(experiment, settings=settings.model_copy(update=alone))
    with (
        suppress(Exception),
        TemporaryDirectory() as logs,
        _quiet(),
        running(experiment, Path(logs)) as trainer,
    ):
        return trainer.runners.each(methodcaller("probe"))[0]
    return None


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences logging, since the check itself will give the same warnings."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def save_picture(picture: object, path: Path) -> None:
    """Writes what the env drew, or what its vision model was given, as a PNG."""
    content, path = video.packed(picture), local_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --picture.") from None
