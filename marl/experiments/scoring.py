"""Scoring a saved policy beside the env's baselines."""

from collections.abc import Sequence
from pathlib import Path

from marl.config.experiment import check_experiment
from marl.experiments import videos
from marl.experiments.planning import plan_experiment
from marl.experiments.training import algorithm_config, running_briefly
from marl.runs.checkpoint import Checkpoint
from marl.runs.folder import enter_working_folder, read_config, read_marker
from marl.runs.results import Scores

# Nothing learns, and the ordinary runners build the evaluation envs.
NO_LEARNERS = {
    "num_learners": 0,
    "num_gpus_per_learner": 0.0,
    "evaluation_interval": None,
    "evaluation_num_env_runners": 0,
}
NO_TRAINING = NO_LEARNERS | {"pretrain": None, "start_from": None}


def score_run(run: Path, overrides: Sequence[str], episodes: int, video: Path | None = None) -> Scores:
    """A saved policy's scores on unseen episodes, beside the env's baselines and random play."""
    video = videos.check_path(video) if video else None
    saved = Checkpoint(run)
    run, saved.folder = run.expanduser().resolve(), saved.folder.resolve()
    values = {"algorithm": saved.manifest["algorithm"], **saved.manifest["settings"]}
    for file in (run / "config.yaml", saved.folder.parent.parent / "config.yaml"):
        if file.is_file() and (file.parent / "run.json").is_file():
            values = read_config(file.parent).values
            enter_working_folder(read_marker(file.parent))
            break
    # Laid over here, so that overrides on the command line have the last word.
    values["env_config"] |= values["evaluation_config"].pop("env_config", {})
    experiment = check_experiment(run.name, saved.with_own_opponents(values) | NO_TRAINING, overrides)
    plan_experiment(experiment)

    from marl.sampling import evaluation  # loads torch, so only once the experiment has been accepted

    config = algorithm_config(experiment)
    config.in_evaluation = True
    with running_briefly(config) as algorithm:
        algorithm.restore_policy(saved.folder)
        seeds = evaluation.unseen_seeds(experiment.settings.seed or 0, episodes)
        runners = algorithm.env_runner_group.pool
        if video:  # first, so that an env that cannot draw is refused at once
            (frames,) = runners.each(lambda runner: runner.record_video(seeds[0]), only=runners.ready()[:1])
            videos.write(video, frames)
        scores = evaluation.compare(runners, seeds, baselines="all")
    return scores | {"checkpoint": str(saved.folder), "simulated_gpus": experiment.settings.simulated_gpus}
