"""Keeping a run folder up to date, iteration by iteration."""

import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from marl.config.run_settings import CheckpointSettings
from marl.processes.signals import uninterrupted
from marl.runs.folder import RunFolder


class Recorder:
    def __init__(
        self, folder: RunFolder, algorithm: Any, keeping: CheckpointSettings, seconds: float
    ) -> None:
        """`seconds` were spent training in earlier lives."""
        self._folder, self._algorithm, self._keeping = folder, algorithm, keeping
        self._start, self._saved_at, self.seconds = time.monotonic() - seconds, seconds, seconds
        self._score: float | None = None  # decides which checkpoint is the best

    def record(self, result: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the line of `metrics.jsonl`."""
        self.seconds = time.monotonic() - self._start
        self._folder.metrics.append(row := _row(result, self.seconds))
        judged = row.get("evaluation") if self._algorithm.config.evaluation_interval else row
        if judged and math.isfinite(judged["episode_return"]):
            self._score = judged["episode_return"]
        if self.seconds - self._saved_at >= self._keeping.checkpoint_every_s:
            self._saved_at = self.seconds
            try:
                self.save()
                self._score = None  # a later checkpoint must earn its own
            except OSError as error:
                message = f"No checkpoint could be saved. Training goes on, and the last one stands. {error}"
                self._algorithm.event_log.note("checkpoint_failed", message)
        return row

    def save(self) -> None:
        steps = self._algorithm.env_steps
        facts = {"env_steps": steps, "seconds": self.seconds, "score": self._score}
        with uninterrupted():
            self._folder.add_checkpoint(
                steps, partial(self._algorithm.save_to_path, _run=facts), self._keeping.keep_checkpoints
            )


def _row(result: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    sampled = result["env_runners"]
    row = {
        "iteration": result["training_iteration"],
        "env_steps": sampled["num_env_steps_sampled_lifetime"],
        "seconds": round(seconds, 3),
        "time": round(time.time(), 3),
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
