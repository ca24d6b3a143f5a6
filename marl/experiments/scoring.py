"""Scoring a saved policy beside the env's baselines."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from marl import activity
from marl.config.algorithm_settings import SETTINGS
from marl.config.experiment import Experiment, check_experiment
from marl.config.layers import Override
from marl.config.run_settings import RunSettings
from marl.envs.registry import check_module
from marl.errors import ConfigError
from marl.experiments import videos
from marl.experiments.launching import running_briefly
from marl.experiments.planning import plan_experiment
from marl.files import local_path
from marl.runs.checkpoint import MANIFEST, Checkpoint, keep_acting
from marl.runs.folder import MARKER, enter_working_folder, is_running, read_config, read_marker
from marl.runs.metrics_log import to_json
from marl.runs.results import Scores
from marl.schema.secret_store import hidden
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


class Trained(NamedTuple):
    """A saved policy, its run's folder, its checkpoint's name for reports, and the command's own folder."""

    saved: Checkpoint
    run: Path
    name: str
    asked_in: str


@contextmanager
def opened(run: Path | str) -> Iterator[Trained]:
    """A run's policy, for a block. That of a live run is copied, since the run deletes old checkpoints."""
    if is_running(path := local_path(run)) and (path / MARKER).exists() and not _has_saved(path):
        raise ConfigError(f"{run} has no checkpoint yet. It saves one after its first iteration.")
    saved = Checkpoint(run)
    saved.folder = folder = saved.folder.resolve()
    if not is_running(folder.parent.parent):
        yield Trained(saved, local_path(run).resolve(), str(folder), os.getcwd())
        return
    with tempfile.TemporaryDirectory(prefix="marl-") as copy:
        for file in [
            MANIFEST,
            *(f"{part}.safetensors" for part in saved.manifest["parts"] if part != "training"),
        ]:
            shutil.copy(folder / file, copy)
        yield Trained(Checkpoint(copy), folder.parent.parent, str(folder), os.getcwd())


def _has_saved(run: Path) -> bool:
    return any(any((run / stage).glob("checkpoints/step_*")) for stage in (".", "pretrain"))


def score_run(
    run: Path, overrides: Sequence[str], episodes: int, video: Path | None = None, scripts: Sequence[str] = ()
) -> Scores:
    """A saved policy's scores on unseen episodes, beside `scripts`, the env's baselines and random play."""
    video = videos.check_path(video) if video else None
    with opened(run) as trained:
        experiment = _with_scripts(trained, overrides, scripts)
        return _score(trained, experiment, episodes, scripts, video, keeps_choice=not overrides)


def score_env_configs(
    run: Path, configs: Sequence[Values], overrides: Sequence[str], episodes: int, scripts: Sequence[str] = ()
) -> Iterator[Scores]:
    """The scores of `score_run` with each of these changes to `env_config`. All are checked first."""
    with opened(run) as trained:
        own, *changed = (
            _with_scripts(trained, [*overrides, *change], scripts)
            for change in [[], *([{"env_config": each}] for each in configs)]
        )
        # Greedy play or sampling is chosen on the run's own env, and not on those that are held out.
        if not trained.saved.manifest.get("acting") and trained.saved.manifest["actor"] != "q":
            with playing(own, trained.saved, episodes, keeps_choice=not overrides, settles_choice=True):
                pass
        for config, experiment in zip(configs, changed, strict=True):
            try:
                scores = _score(trained, experiment, episodes, scripts)
            except Exception as error:
                error.add_note(f"With the entry {to_json(hidden(config))} of --env-configs.")
                raise
            yield scores | {"env_config": hidden(config)}


def _with_scripts(trained: Trained, overrides: Sequence[Override], scripts: Sequence[str]) -> Experiment:
    """The saved experiment, which can also import the scripts from the folder where the command was given."""
    experiment = saved_experiment(trained.run, trained.saved, overrides)
    folders = list(dict.fromkeys([*experiment.run.import_folders, *([trained.asked_in] if scripts else [])]))
    for script in scripts:
        if ":" not in script:
            raise ConfigError(
                f"--baseline {script} must be a module's name and a callable, as in my_lab:expert."
            )
        check_module(script, folders, "--baseline")
    return replace(experiment, run=experiment.run.model_copy(update={"import_folders": folders}))


def _score(
    trained: Trained,
    experiment: Experiment,
    episodes: int,
    scripts: Sequence[str],
    video: Path | None = None,
    keeps_choice: bool = False,
) -> Scores:
    from marl.sampling import evaluation  # loads torch, so only once the experiment has been accepted

    with playing(experiment, trained.saved, episodes, keeps_choice) as trainer:
        runners = trainer.runners
        seeds = evaluation.unseen_seeds(experiment.settings.seed or 0, episodes)
        if video:  # first, so that an env that cannot draw is refused at once
            activity.begin("Filming an episode")
            (frames,) = runners.each(lambda runner: runner.record_video(seeds[0]), only=runners.ready()[:1])
            videos.write(video, frames)
        scores = trainer.evaluator.score(seeds, "all", scripts)
    return scores | {"checkpoint": trained.name, "simulated_gpus": experiment.settings.simulated_gpus}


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
    experiment: Experiment,
    saved: Checkpoint,
    episodes: int,
    keeps_choice: bool = False,
    settles_choice: bool = False,
) -> Iterator["Trainer"]:
    """A trainer with evaluation envs and the saved policy. It chooses greedy play or sampling if need be.

    `keeps_choice` writes that choice to the checkpoint, and `settles_choice` holds `saved` to it in memory.
    """
    from marl.sampling.evaluation import MOST_CHOICE_EPISODES

    activity.begin("Starting the envs")
    with running_briefly(experiment, in_evaluation=True) as trainer:
        trainer.restore_policy(saved)
        if (choice := trainer.evaluator.choice).saved is None:
            trainer.choose_acting(is_last=True, episodes=min(max(episodes, 2), MOST_CHOICE_EPISODES))
            if keeps_choice and "acting" in saved.manifest:  # an older policy keeps acting greedily
                with suppress(OSError):  # it may be read-only
                    keep_acting(saved.folder, choice.saved)
            if settles_choice:
                saved.manifest["acting"] = choice.saved
        yield trainer


def _without_own_learning(values: Values, actor: str) -> Values:
    """Settings whose policy acts the same, but that need neither the user's algorithm nor their mixer."""
    if values["algorithm"] not in SETTINGS and actor in STAND_INS:  # a custom policy needs its algorithm
        kept = {*SETTINGS[STAND_INS[actor]].fields(), *RunSettings.fields()}
        values = {key: each for key, each in values.items() if key in kept} | {"algorithm": STAND_INS[actor]}
    return values if values.get("mixer") in ("qmix", None) else values | {"mixer": "vdn"}
