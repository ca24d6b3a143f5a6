"""A run, from launch to its last checkpoint."""

import logging
import math
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from marl.experiments.experiment import Experiment
from marl.experiments.run_folder import RunFolder

if TYPE_CHECKING:
    from marl.rllib.algorithm import TeamAlgorithm

logger = logging.getLogger("marl")


class Display(Protocol):
    def started(self, placement: Mapping[str, Any], team: str) -> None: ...
    def progressed(self, row: Mapping[str, Any]) -> None: ...
    def say(self, text: str) -> None: ...


def train(experiment: Experiment, folder: RunFolder, display: Display) -> dict[str, Any] | None:
    """Returns the final evaluation, if there is one. An interrupt or a failure still leaves a checkpoint."""
    from marl.rllib import evaluation  # loads Ray, so only once the experiment has been accepted

    config = experiment.config()
    config._log_dir = str(folder.path)
    with closing(folder), running(config) as algorithm:
        display.started(algorithm.placement(), algorithm.team.describe())
        _iterate(algorithm, experiment, folder, display)
        folder.write_json("placement.json", algorithm.placement())  # envs may have loaded models since
        if not (episodes := experiment.run.final_evaluation_episodes):
            return None
        display.say(f"Playing {episodes} unseen episodes with the policy and with each baseline.")
        algorithm.env_runner_group.sync_weights(from_worker_or_learner_group=algorithm.learner_group)
        seeds = evaluation.unseen_seeds(experiment.settings.seed, episodes)
        scores = evaluation.compare(algorithm.env_runner_group, seeds, with_random=False)
        folder.write_json("evaluation.json", scores)
        return scores


@contextmanager
def running(config: Any) -> Iterator["TeamAlgorithm"]:
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        with _uninterrupted():
            algorithm.stop()


@contextmanager
def running_briefly(config: Any) -> Iterator["TeamAlgorithm"]:
    """With no run folder. Its logs are kept only after a failure, whose message points into them."""
    config._log_dir = tempfile.mkdtemp(prefix="marl-")
    with running(config) as algorithm:
        yield algorithm
    shutil.rmtree(config._log_dir)


def _iterate(algorithm: "TeamAlgorithm", experiment: Experiment, folder: RunFolder, display: Display) -> None:
    stop, start = experiment.run.stop, time.monotonic()
    saved_at, seconds = 0.0, 0.0

    def save() -> None:
        with _uninterrupted():
            folder.add_checkpoint(algorithm.env_steps, algorithm.save_to_path)

    try:
        while algorithm.env_steps < (stop.env_steps or math.inf) and seconds < (stop.seconds or math.inf):
            result = algorithm.train()
            seconds = time.monotonic() - start
            row = _row(result, seconds)
            folder.log_metrics(row)
            display.progressed(row)
            if seconds - saved_at >= experiment.run.checkpoint_every_s:
                save()
                saved_at = seconds
    except BaseException:
        if algorithm.env_steps:
            try:
                save()
            except Exception as second:  # must not hide the first
                logger.warning("No last checkpoint could be saved: %s", second)
        raise
    save()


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
        "learners": result["learners"],
    }
    if judged := result.get("evaluation", {}).get("env_runners"):
        row["evaluation"] = {"episode_return": judged["episode_return_mean"], "metrics": judged["metrics"]}
    return row | {key: result[key] for key in ["simulated_gpus"] if key in result}


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cut short a checkpoint, or the closing of simulators."""
    received: list[int] = []
    handlers = {
        each: signal.signal(each, lambda number, _: received.append(number))
        for each in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt
