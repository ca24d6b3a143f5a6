"""A run, from launch to its last checkpoint."""

import logging
import math
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol

from marl.errors import MarlError
from marl.experiments import bottleneck
from marl.experiments.experiment import Experiment
from marl.experiments.pushing import serve_pushes
from marl.experiments.resuming import Resumption
from marl.experiments.run_folder import RunFolder
from marl.faults.signals import uninterrupted
from marl.rllib.checkpoint import Checkpoint

if TYPE_CHECKING:
    from marl.rllib.algorithm import TeamAlgorithm

logger = logging.getLogger("marl")


class Display(Protocol):
    def started(self, placement: Mapping[str, Any], team: str) -> None: ...
    def progressed(self, row: Mapping[str, Any]) -> None: ...
    def scored(self, scores: Mapping[str, Any]) -> None: ...
    def say(self, text: str) -> None: ...


def train(
    experiment: Experiment, folder: RunFolder, display: Display, resumption: Resumption | None = None
) -> dict[str, Any] | None:
    """Returns the final evaluation, if there is one. An interrupt or a failure still leaves a checkpoint."""
    start = None
    if not (resumption and resumption.saved):
        start = _pretrain(experiment, folder, display, resumption) or _chosen_start(experiment)
    return _train(experiment, folder, display, resumption, start, baselines="own")


def _chosen_start(experiment: Experiment) -> Checkpoint | None:
    return Checkpoint(experiment.run.start_from, "training") if experiment.run.start_from else None


def _pretrain(
    experiment: Experiment, parent: RunFolder, display: Display, outer: Resumption | None
) -> Checkpoint | None:
    """An ordinary run, in a folder inside the parent's."""
    if (stage := experiment.pretraining()) is None:
        return None
    folder = parent.pretraining(stage)
    record = partial(parent.write_config, outer.recorded if outer else experiment)  # for the next resume
    resumption = Resumption(stage, stage, Checkpoint(folder.path, "training")) if folder.checkpoints else None
    if not (resumption and resumption.is_over(folder)):
        display.say(f"Pre-training, into {folder.path}")
        start = None if resumption else _chosen_start(stage)
        if scores := _train(stage, folder, display, resumption, start, "none", record):
            display.scored(scores)
    display.say("Pre-training is done. Training goes on from its weights.")
    return Checkpoint(folder.path, "training")


def _train(
    experiment: Experiment,
    folder: RunFolder,
    display: Display,
    resumption: Resumption | None,
    start: Checkpoint | None,
    baselines: Literal["none", "own"],
    accepted: Callable[[], object] = bool,
) -> dict[str, Any] | None:
    from marl.rllib import evaluation  # loads Ray, so only once the experiment has been accepted

    config = experiment.config()
    config._log_dir = str(folder.path)
    with closing(folder.metrics), running(config) as algorithm:
        display.started(algorithm.placement(), algorithm.team.describe())
        if start:
            algorithm.start_from(start)
        if resumption:
            display.say(resumption.apply(algorithm, folder))
        accepted()
        spent = _iterate(algorithm, experiment, folder, display, resumption.seconds if resumption else 0.0)
        placement = algorithm.placement()  # envs may have loaded models since
        folder.write_json("placement.json", placement)
        if spent:
            display.say(bottleneck.explain(spent, experiment.settings, placement))
        if not (episodes := experiment.run.final_evaluation_episodes):
            return None
        display.say(
            f"Playing {episodes} unseen episodes with the policy"
            + (" and with each baseline." if baselines == "own" else ".")
        )
        seeds = evaluation.unseen_seeds(experiment.settings.seed, episodes)
        scores = evaluation.compare(algorithm.env_runner_group, seeds, baselines)
        folder.write_json("evaluation.json", scores)
        return scores


@contextmanager
def running(config: Any) -> Iterator["TeamAlgorithm"]:
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        with uninterrupted():  # a second Ctrl-C must not cut short the closing of simulators
            algorithm.stop()


@contextmanager
def running_briefly(config: Any) -> Iterator["TeamAlgorithm"]:
    """With no run folder. Its logs are kept only after a failure, whose message points into them."""
    config._log_dir = tempfile.mkdtemp(prefix="marl-")
    with running(config) as algorithm:
        yield algorithm
    shutil.rmtree(config._log_dir)


def _iterate(
    algorithm: "TeamAlgorithm", experiment: Experiment, folder: RunFolder, display: Display, seconds: float
) -> Counter[str]:
    """Returns the time split of all its iterations, with the runners' CPU time as `cpu`."""
    spent: Counter[str] = Counter()
    run, start, saved_at = experiment.run, time.monotonic() - seconds, seconds
    score: float | None = None  # decides which checkpoint is the best

    def save() -> None:
        facts = {"env_steps": algorithm.env_steps, "seconds": seconds, "score": score}
        with uninterrupted():
            folder.add_checkpoint(
                algorithm.env_steps, partial(algorithm.save_to_path, _run=facts), run.keep_checkpoints
            )

    try:
        while not run.stop.reached(algorithm.env_steps, seconds):
            result = algorithm.train()
            seconds = time.monotonic() - start
            spent.update(result["time_split"], cpu=result["env_runners"]["cpu_seconds"])
            row = _row(result, seconds)
            folder.metrics.append(row)
            display.progressed(row)
            judged = row.get("evaluation") if experiment.settings.evaluation_interval else row
            if judged and math.isfinite(judged["episode_return"]):
                score = judged["episode_return"]
            serve_pushes(folder.path, algorithm)
            if seconds - saved_at >= run.checkpoint_every_s:
                saved_at = seconds
                try:
                    save()
                    score = None  # a later checkpoint must earn its own
                except OSError as error:
                    message = (
                        f"No checkpoint could be saved. Training goes on, and the last one stands. {error}"
                    )
                    algorithm.journal.note("checkpoint_failed", message)
    except BaseException:
        if algorithm.env_steps or not folder.checkpoints:
            try:
                save()
            except Exception as second:  # must not hide the first
                logger.warning("No last checkpoint could be saved: %s", second)
        raise
    try:
        save()
    except OSError as error:
        raise MarlError(f"The final checkpoint could not be saved; earlier ones stand. {error}") from error
    return spent


def _row(result: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    sampled = result["env_runners"]
    row = {
        "iteration": result["training_iteration"],
        "env_steps": sampled["num_env_steps_sampled_lifetime"],
        "seconds": round(seconds, 3),
        "episodes": sampled["num_episodes_lifetime"],
        "episode_return": sampled["episode_return_mean"],
        "reward_per_step": sampled["reward_per_step"],
        "episode_length": sampled["episode_len_mean"],
        "group_returns": sampled["module_episode_returns_mean"],
        "metrics": sampled["metrics"],
        "weights_version": sampled["weights_version"],
        "weights_lag": sampled["weights_lag"],
        "time_split": {part: round(spent, 4) for part, spent in result["time_split"].items()},
        "events": result["events"],
        "learners": result["learners"],
    }
    if judged := result.get("evaluation", {}).get("env_runners"):
        row["evaluation"] = {"episode_return": judged["episode_return_mean"], "metrics": judged["metrics"]}
    return row | {key: result[key] for key in ["simulated_gpus"] if key in result}
