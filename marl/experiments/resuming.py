"""Resumes a run from its latest intact checkpoint."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marl.config.experiment import Experiment, check_experiment
from marl.config.layers import parse_override
from marl.errors import ConfigError
from marl.runs.changes import Changes, changes_between, describe
from marl.runs.checkpoint import KEPT_BY_WEIGHTS, UNSAVED, Checkpoint, plain
from marl.runs.folder import RunFolder, enter_working_folder, read_config, read_marker
from marl.schema.secret_store import hidden, revealed
from marl.schema.section import Values, keys_of

if TYPE_CHECKING:
    from marl.training.trainer import Trainer

ESSENTIAL = ("algorithm", "mixer", "extra_loss")  # script parts without which a run cannot resume
NAMEABLE = (*ESSENTIAL, "callbacks", "learner_class")
OF_A_LAUNCH = ("local", "fixed_groups")  # a checkpoint has these as they were launched, not as recorded


@dataclass(frozen=True)
class Resumption:
    """What a resumed run needs: its experiment, and the checkpoint that it starts from."""

    experiment: Experiment
    recorded: Experiment  # for config.yaml: without the settings of this launch alone
    saved: Checkpoint | None  # None if the run ended before its first

    @classmethod
    def of(cls, folder: RunFolder, overrides: Sequence[str], local: bool) -> "Resumption":
        """Reads a run folder, and changes nothing in it."""
        values, places = read_config(folder.path)
        if folder.has_lost_checkpoints:
            raise ConfigError(
                f"The checkpoints of {folder.path} are gone, so it cannot go on. Put one back, or repeat the "
                f"run in a new folder: marl train {shlex.quote(str(folder.path / 'config.yaml'))}"
            )
        saved = Checkpoint(folder.path, "training") if folder.checkpoints else None
        enter_working_folder(read_marker(folder.path))
        _check_script_parts(values.pop("script_only", []), overrides)
        experiment = recorded = check_experiment(folder.path.name, values, overrides, places)
        if saved:
            _check_kept_by_weights(saved.manifest["settings"], recorded.to_json())
        launched = saved.with_own_opponents(values) if saved else values
        if local:
            overrides = [*overrides, "local=true"]
        if local or launched != values:
            experiment = check_experiment(recorded.name, launched, overrides)
        return cls(experiment, recorded, saved)

    @property
    def env_steps(self) -> int:
        """The env steps up to the checkpoint."""
        return self.saved.manifest["run"].get("env_steps", 0) if self.saved else 0

    @property
    def seconds(self) -> float:
        """The training time up to the checkpoint."""
        return self.saved.manifest["run"].get("seconds", 0.0) if self.saved else 0.0

    def is_over(self, folder: RunFolder) -> bool:
        """Whether the run has reached its `stop`, and has had any final evaluation."""
        run, settings = self.experiment.run, self.experiment.settings
        unscored = run.final_evaluation_episodes and not (folder.path / "evaluation.json").exists()
        updates = self.saved.input_updates if self.saved else 0
        has_learned = settings.is_offline and updates >= settings.updates_on_input
        return (run.stop.reached(self.env_steps, self.seconds) or has_learned) and not unscored

    def apply(self, trainer: "Trainer", folder: RunFolder) -> str:
        """Loads the checkpoint and, only if it fits, rewinds the folder. Returns what happened."""
        message = "The run has no checkpoint, so it starts again from step 0."
        if self.saved:
            trainer.hooks.load_checkpoint(self.saved)
            message = f"Resumed at {trainer.env_steps:,} env steps, from {self.saved.folder.name}."
            if self.saved.manifest.get("lacks_replay"):
                message += " It was saved without its replay, which now fills again."
            if self.saved.damaged:
                folder.log_event("checkpoint_damaged", self.saved.fallback_message())
                folder.set_aside(self.saved.damaged)
        message = self.record(folder, message)
        folder.metrics.rewind(trainer.env_steps, self.saved.input_updates if self.saved else 0)
        folder.keep_evaluation()
        return message

    def record(self, folder: RunFolder, message: str) -> str:
        """Writes the settings, and an event with those that have changed. Returns the event's message."""
        changes = self._changes_from(read_config(folder.path).values)
        if self.saved:  # only the checkpoint shows what was edited in config.yaml itself
            trained = {k: v for k, v in self.saved.manifest["settings"].items() if k not in OF_A_LAUNCH}
            for key, change in self._changes_from(trained).items():
                if key.split(".")[0] in trained and UNSAVED not in f"{key}{change}":
                    changes.setdefault(key, change)
        if changes:
            message += f" {describe(changes)}"
        folder.write_config(self.recorded.to_json())
        folder.log_event("resumed", message, env_steps=self.env_steps, changes=changes)
        return message

    def _changes_from(self, earlier: Values) -> Changes:
        """The settings that differ from `earlier`, except new keys that have their defaults."""
        now, given = self.recorded.to_json(), set(map(".".join, keys_of(self.recorded.given)))
        sides = {key: each for key, each in earlier.items() if key in now}, now
        # Compared as JSON, with the same placeholder for the same secret.
        old, new = (json.loads(json.dumps(hidden(revealed(plain(each), needed=False)))) for each in sides)
        return {key: each for key, each in changes_between(old, new).items() if "old" in each or key in given}


def _check_kept_by_weights(trained: Values, now: Values) -> None:
    """Refuses a change that the saved weights would undo."""
    for key in KEPT_BY_WEIGHTS:
        if key in trained and key in now and trained[key] != now[key]:
            raise ConfigError(
                f"{key} cannot change on a resume, since the saved weights were trained with "
                f"{key}={json.dumps(trained[key])}. Keep that value, or train a new run."
            )


def _check_script_parts(parts: list[str], overrides: Sequence[str]) -> None:
    """Refuses to drop what only a Tune trial's script has, unless `overrides` name it anew or waive it."""
    given = {key for override in overrides for key in parse_override(override)}
    needed = [key for key in parts if key in ESSENTIAL or "script_only" not in given]
    if missing := [key for key in needed if key not in given]:
        nameable = [f"{key}=module:Name" for key in missing if key in NAMEABLE]
        cure = f" Or move that code to a module, and give {' '.join(nameable)}." if nameable else ""
        waiver = "" if set(missing) & set(ESSENTIAL) else " To go on without, give script_only=[]."
        raise ConfigError(
            f"This trial had its own {', '.join(missing)}, which only its script holds. Go on from that "
            f"script, with Tuner.restore.{cure}{waiver}"
        )
