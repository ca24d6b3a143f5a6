"""Keeping a run folder up to date, iteration by iteration."""

import errno
import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from marl.config.run_settings import CheckpointSettings
from marl.config.settings import Settings
from marl.processes.signals import uninterrupted
from marl.runs.checkpoint import RunProgress, Snapshot
from marl.runs.event_log import EventLog
from marl.runs.folder import RunFolder
from marl.runs.ranking import Basis, Ranking, leaders, task_of
from marl.runs.results import IterationResult, MetricsRow

logger = logging.getLogger("marl")
PASSED_ON = (
    "curriculum_stage",
    "custom",
    "input_updates",
    "past_versions",
    "rating",
    "ratings",
    "simulated_gpus",
)


class Source(Protocol):
    """Where a recorder gets its checkpoints: the trainer's Checkpointer."""

    settings: Settings

    @property
    def env_steps(self) -> int:
        """The env steps sampled so far."""

    @property
    def position(self) -> int:
        """The env steps plus any updates on `input` alone, which names a checkpoint."""

    def snapshot(self, progress: RunProgress) -> AbstractContextManager[Snapshot]:
        """A checkpoint of this moment."""

    def fixed_weights(self) -> dict[str, Any]:
        """The weights of each saved policy that plays a fixed group."""


class Recorder:
    """Writes a run's metrics and checkpoints. `seconds` were spent training before this launch."""

    row: MetricsRow  # the latest line of `metrics.jsonl`

    def __init__(
        self, folder: RunFolder, source: Source, log: EventLog, rules: CheckpointSettings, seconds: float
    ) -> None:
        self.folder, self._source, self._log, self._rules = folder, source, log, rules
        self._start, self._saved_at, self.seconds = time.monotonic() - seconds, seconds, seconds
        self._scores: dict[int, float] = {}  # the latest score, by the position of its weights
        settings, self._is_finished = source.settings, False
        evaluates, stages = bool(settings.evaluation_interval), len(settings.curriculum or ())
        self._ranking = Ranking(rules.best_by, evaluates, settings.self_play is not None, stages)
        self._basis = Basis(self._ranking.name, task_of(settings, source.fixed_weights()))
        self._best, self._has_begun = folder.best_score(self._basis), False
        self._ranking.may_be_missing |= math.isfinite(self._best)
        self._writing: Future[None] | None = None
        self._left_out = ""
        self._stopgap: Path | None = None  # a checkpoint that is only there until the first one is due

    def record(self, result: IterationResult) -> None:
        """Logs an iteration, and starts writing a checkpoint if one is due or would be the best."""
        self.seconds = time.monotonic() - self._start
        if is_first := not self._has_begun:
            self._has_begun = True
            self._report_new_basis()
        self.row = row = _row(result, self.seconds)
        self.folder.metrics.append(row)
        score = self._ranking.score(row)
        self._scores = {row["env_steps"] + row.get("input_updates", 0): score} if math.isfinite(score) else {}
        is_best = self._ranking.saves_each_best and score > self._best
        if is_best or self.seconds - self._saved_at >= self._rules.checkpoint_every_s:
            self._finish_writing()
            self._saved_at = self.seconds
            self._begin_writing()
        elif is_first and not self.folder.checkpoints:  # so that `marl eval` works at once
            self._stopgap = self.folder.checkpoint_at(self._source.position)
            self._begin_writing()
        elif self._writing and self._writing.done():
            self._finish_writing()

    def finish(self) -> None:
        """Adds the last checkpoint to the folder, and returns once that is complete."""
        self._is_finished = True
        with uninterrupted():
            self._finish_writing()
            writing, self._writing = self._begin_writing(), None
            writing.result()
            self._report_left_out()

    def close(self) -> None:
        """Finishes a run that was cut short. A failure only warns, so that it hides no other error."""
        try:
            if not self._is_finished and (self._source.position or not self.folder.checkpoints):
                self.finish()
        except Exception as error:
            logger.warning("No last checkpoint could be saved: %s", error)

    def _report_new_basis(self) -> None:
        for best in leaders(self.folder.checkpoints)[:1]:
            if best.basis and best.basis != self._basis and math.isfinite(best.score):
                kept = str(best.checkpoint.relative_to(self.folder.path))
                cause = self._basis.difference_from(best.basis)
                message = f"`best` is ranked anew, since {cause}. The best so far is kept, as {kept}."
                self._log.note("best_ranked_anew", message, kept=kept)

    def _begin_writing(self) -> Future[None]:
        steps, held = self._source.position, ExitStack()
        score, score_by = self._scores.get(steps), self._ranking.name
        progress = RunProgress(
            env_steps=self._source.env_steps, seconds=self.seconds, score=score, score_by=score_by
        )
        progress["task"] = self._basis.task or {}

        def add_checkpoint() -> None:
            with held:
                self._add(steps, snapshot)

        with uninterrupted():
            snapshot = held.enter_context(self._source.snapshot(progress))
            self._best = max(self._best, self._scores.get(steps, -math.inf))
            writer = ThreadPoolExecutor(1, "marl-checkpoint")
            self._writing = writer.submit(add_checkpoint)
            writer.shutdown(wait=False)
            return self._writing

    def _add(self, steps: int, snapshot: Snapshot) -> None:
        """Writes the checkpoint, without its replay if the disk is too full for that."""
        folder = self.folder
        add = partial(folder.add_checkpoint, steps, keep=self._rules.keep_checkpoints, replaces=self._stopgap)
        if folder.checkpoint_at(steps).exists():  # then the call only prunes older ones
            return add(snapshot.write)
        light, fits = snapshot.without_replay(), folder.make_room(snapshot.size)
        if fits or not light:
            try:
                return add(snapshot.write)
            except OSError as error:  # a quota does not show in the free space
                if not light or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
        folder.make_room(light.size)
        add(light.write)
        self._left_out = f"The checkpoint at {steps:,} env steps lacks its replay, for want of disk space."

    def _report_left_out(self) -> None:
        """Logs a checkpoint's missing replay. This runs on the main thread, which owns the log."""
        message, self._left_out = self._left_out, ""
        if message:
            self._log.note("checkpoint_without_replay", message)

    def _finish_writing(self) -> None:
        """Waits for any checkpoint that is being written, and reports if that failed."""
        if self._writing is None:
            return
        error, self._writing = self._writing.exception(), None
        self._report_left_out()
        if isinstance(error, OSError):
            message = f"No checkpoint could be saved. Training goes on, and the last one stands. {error}"
            self._log.note("checkpoint_failed", message)
            self._best = self.folder.best_score(self._basis)
        elif error:
            raise error


def _row(result: IterationResult, seconds: float) -> MetricsRow:
    sampled = result["env_runners"]
    row: MetricsRow = {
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
    if "num_env_steps_dropped" in sampled:
        row["dropped_steps"] = sampled["num_env_steps_dropped"]
    if "evaluation" in result and (scored := result["evaluation"].get("env_runners")):
        row["evaluation"] = {
            "episode_return": scored["episode_return_mean"],
            "episode_length": scored.get("episode_len_mean", math.nan),
            "group_returns": scored.get("module_episode_returns_mean", {}),
            "metrics": scored["metrics"],
        }
        if failed := scored.get("failed_episodes"):
            row["evaluation"]["failed_episodes"] = failed
        if cut := scored.get("cut_episodes"):
            row["evaluation"]["cut_episodes"] = cut
    if failed := sampled["failed_episodes"]:
        row["failed_episodes"] = failed
    return cast(MetricsRow, row | {key: value for key, value in result.items() if key in PASSED_ON})
