"""Scoring a saved policy beside the env's baselines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from marl.experiments import yaml_files
from marl.experiments.experiment import check_experiment
from marl.experiments.planning import plan_experiment
from marl.experiments.run_folder import enter_working_folder
from marl.experiments.training import running_briefly
from marl.rllib.checkpoint import Checkpoint

# Nothing learns, and the ordinary runners build the evaluation envs.
NO_TRAINING = {
    "num_learners": 0,
    "num_gpus_per_learner": 0,
    "evaluation_interval": None,
    "evaluation_num_env_runners": 0,
}


def score_run(run: Path, overrides: Sequence[str], episodes: int) -> dict[str, Any]:
    saved = Checkpoint(run := run.expanduser().resolve())
    values = {"algorithm": saved.manifest["algorithm"], **saved.manifest["settings"]}
    for file in (run / "config.yaml", saved.folder.parent.parent / "config.yaml"):
        if file.is_file() and (file.parent / "run.json").is_file():
            values = yaml_files.parse(file.read_bytes(), str(file))
            enter_working_folder(file.parent)
            break
    # Laid over here, so that overrides on the command line have the last word.
    values["env_config"] |= values["evaluation_config"].pop("env_config", {})
    experiment = check_experiment(run.name, saved.with_own_opponents(values) | NO_TRAINING, overrides)
    plan_experiment(experiment)

    from marl.rllib import evaluation  # loads Ray, so only once the experiment has been accepted

    config = experiment.config()
    config.in_evaluation = True
    with running_briefly(config) as algorithm:
        algorithm.restore_policy(saved.folder)
        seeds = evaluation.unseen_seeds(experiment.settings.seed or 0, episodes)
        scores = evaluation.compare(algorithm.env_runner_group, seeds, with_random=True)
    return scores | {"checkpoint": str(saved.folder), "simulated_gpus": experiment.settings.simulated_gpus}
