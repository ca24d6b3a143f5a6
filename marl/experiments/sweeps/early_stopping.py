"""ASHA (Li et al. 2020), with its rungs rebuilt from the trials' own metrics after an interruption."""

from types import SimpleNamespace
from typing import Any

from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import ASHAScheduler

from marl.errors import ConfigError
from marl.experiments.sweeps.folder import SweepFolder
from marl.files import read_lines
from marl.runs.metrics_log import numbers
from marl.schema.section import Values


class ASHAByName(ASHAScheduler):
    """ASHA that identifies trials by name. A resumed trial has a new id, and would enter its rungs twice."""

    def note(self, name: str, result: Values) -> str:
        """Takes a trial's result, and returns Tune's decision to continue or stop it."""
        trial: Any = SimpleNamespace(trial_id=name)
        super().on_trial_add(None, trial)
        return super().on_trial_result(None, trial, result)

    def on_trial_result(self, tune_controller: object, trial: TuneTrial, result: Values) -> str:
        return self.note(trial.config["trial"], result)

    def on_trial_complete(self, *_: object, **__: object) -> None:
        """Does nothing. Tune's would rank the last result a second time, under the id."""


def scheduler_of(folder: SweepFolder) -> ASHAByName | None:
    """The sweep's scheduler, if it stops trials early, with all that they have scored so far."""
    sweep = folder.sweep
    if not sweep.early_stopping:
        return None
    if not (grace := sweep.grace_env_steps or (folder.experiment.run.stop.env_steps or 0) // 9):
        raise ConfigError("sweep.early_stopping needs stop.env_steps or sweep.grace_env_steps.")
    scheduler = ASHAByName(
        "env_steps", "race_score", sweep.mode, max_t=2**62, grace_period=grace, reduction_factor=3
    )
    for trial in folder.trials:
        for row in (dict(numbers(row)) for row in read_lines(folder.path / trial.name / "metrics.jsonl")):
            if sweep.metric in row:
                scheduler.note(trial.name, {"env_steps": row["env_steps"], "race_score": row[sweep.metric]})
    return scheduler
