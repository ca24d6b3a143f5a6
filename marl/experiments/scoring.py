"""Scoring a saved policy beside the env's baselines."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from marl.config.algorithm_settings import SETTINGS
from marl.config.experiment import Experiment, check_experiment
from marl.config.layers import Override
from marl.config.run_settings import RunSettings
from marl.experiments import videos
from marl.experiments.launching import running_briefly
from marl.experiments.planning import plan_experiment
from marl.runs.checkpoint import Checkpoint, keep_acting
from marl.runs.folder import enter_working_folder, read_config, read_marker
from marl.runs.results import Scores
from marl.schema.section import Values

if TYPE_CHECKING:
    from marl.training.trainer import Trainer

# Nothing learns, and the ordinary runners build the evaluation envs.
NO_LEARNERS = {
    "num_learners": 0,
    "num_gpus_per_learner": 0.0,
    "evaluation_interval": None,
    "evaluation_num_env_runners": 0,
}
NO_TRAINING = NO_LEARNERS | dict.fromkeys(["pretrain", "start_from", "learner_class", "extra_loss"])
STAND_INS = {"q": "qmix", "stochastic": "ppo", "soft": "masac"}  # for a user's algorithm, by kind of actor


def score_run(run: Path, overrides: Sequence[str], episodes: int, video: Path | None = None) -> Scores:
    """A saved policy's scores on unseen episodes, beside the env's baselines and random play."""
    video = videos.check_path(video) if video else None
    saved = Checkpoint(run)
    run, saved.folder = run.expanduser().resolve(), saved.folder.resolve()
    experiment = saved_experiment(run, saved, overrides)

    from marl.sampling import evaluation  # loads torch, so only once the experiment has been accepted

    with playing(experiment, saved, episodes, keeps_choice=not overrides) as trainer:
        runners = trainer.runners
        seeds = evaluation.unseen_seeds(experiment.settings.seed or 0, episodes)
        if video:  # first, so that an env that cannot draw is refused at once
            (frames,) = runners.each(lambda runner: runner.record_video(seeds[0]), only=runners.ready()[:1])
            videos.write(video, frames)
        scores = trainer.evaluator.score(seeds, "all")
    return scores | {"checkpoint": str(saved.folder), "simulated_gpus": experiment.settings.simulated_gpus}


def saved_experiment(run: Path, saved: Checkpoint, overrides: Sequence[Override]) -> Experiment:
    """The checked experiment that plays a saved policy. This moves to the working folder of its launch."""
    values = {"algorithm": saved.manifest["algorithm"], **saved.manifest["settings"]}
    for file in (run / "config.yaml", saved.folder.parent.parent / "config.yaml"):
        if file.is_file() and (file.parent / "run.json").is_file():
            values = read_config(file.parent).values
            enter_working_folder(read_marker(file.parent))
            break
    # Merged in here, so that overrides on the command line have the last word.
    values["env_config"] |= values["evaluation_config"].pop("env_config", {})
    values = _without_own_learning(saved.with_own_opponents(values), saved.manifest["actor"])
    experiment = check_experiment(run.name, values | NO_TRAINING | {"loggers": {}, "sweep": None}, overrides)
    plan_experiment(experiment)
    return experiment


@contextmanager
def playing(
    experiment: Experiment, saved: Checkpoint, episodes: int, keeps_choice: bool = False
) -> Iterator["Trainer"]:
    """A trainer with evaluation envs and the saved policy. It chooses greedy play or sampling if need be."""
    from marl.sampling.evaluation import MOST_CHOICE_EPISODES

    with running_briefly(experiment, in_evaluation=True) as trainer:
        trainer.restore_policy(saved.folder)
        if (choice := trainer.evaluator.choice).saved is None:
            trainer.choose_acting(is_last=True, episodes=min(max(episodes, 2), MOST_CHOICE_EPISODES))
            if keeps_choice and "acting" in saved.manifest:  # an older policy keeps acting greedily
                with suppress(OSError):  # it may be read-only
                    keep_acting(saved.folder, choice.saved)
        yield trainer


def _without_own_learning(values: Values, actor: str) -> Values:
    """Settings whose policy acts the same, but that need neither the user's algorithm nor their mixer."""
    if values["algorithm"] not in SETTINGS and actor in STAND_INS:  # a custom policy needs its algorithm
        kept = {*SETTINGS[STAND_INS[actor]].fields(), *RunSettings.fields()}
        values = {key: each for key, each in values.items() if key in kept} | {"algorithm": STAND_INS[actor]}
    return values if values.get("mixer") in ("qmix", None) else values | {"mixer": "vdn"}
