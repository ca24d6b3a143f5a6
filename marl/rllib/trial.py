"""Keeps the folder of a trial in the user's own Tune script as a run folder, and resumes from it."""

import json
import zlib
from contextlib import suppress
from pathlib import Path

from marl.config.run_settings import CheckpointSettings
from marl.files import read_lines, replace_file
from marl.runs.checkpoint import MANIFEST, UNSAVED, Checkpoint, Damaged
from marl.runs.folder import RunFolder
from marl.schema.section import Values
from marl.training.loop import UPDATES
from marl.training.trainer import Trainer

LINEAGE = "logs/.lineage"  # which trial wrote the checkpoints, from what start, and with which settings


class TrialFolder:
    """A Tune trial's run folder. It decides which checkpoint the trial continues from."""

    def __init__(
        self, path: Path, trial_id: str, trainer: Trainer, experiment: Values, working_folder: str
    ) -> None:
        self._folder = RunFolder.adopt(path, experiment, working_folder)
        self._id, self._trainer, self._settings = trial_id, trainer, _fingerprint(experiment)
        self._restored = False
        self._origin: int | None = None  # the checksum of a checkpoint from another trial

    def note_restored(self, checkpoint: str | Checkpoint) -> None:
        """Notes what Tune has loaded: a checkpoint of this trial, or of another, as for a clone in PBT."""
        path = (checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)).folder
        self._restored, self._origin = True, None
        if not path.resolve().is_relative_to(self._folder.path.resolve()):
            self._origin = zlib.crc32((path / MANIFEST).read_bytes())

    def begin(self) -> None:
        """Resumes and starts recording. Call it at the first iteration, after any restore by Tune."""
        folder, trainer, before = self._folder, self._trainer, self._lineage()
        is_same_trial = before["trial"] == self._id
        # If a scheduler gave another trial's checkpoint, or changed the settings, its checkpoint wins.
        is_alike = self._origin in (None, before["origin"]) and before["settings"] in (None, self._settings)
        descends = is_same_trial and (is_alike or not self._restored)
        origin = before["origin"] if descends else self._origin
        lineage = {"trial": self._id, "origin": origin, "settings": self._settings}
        has_run = bool(folder.has_results or folder.checkpoints)
        # Where Tune's checkpoint is of the last finished iteration, ours adds only the one that failed.
        saved = self._load_later() if descends and (not self._restored or self._is_behind()) else None
        later = self._later()
        folder.metrics.rewind(trainer.env_steps, trainer.loop.counts.get(UPDATES, 0))
        folder.set_aside(later, "abandoned")
        replace_file(folder.path / LINEAGE, json.dumps(lineage))
        if has_run:
            self._announce(saved, later, is_same_trial)
        trainer.start_recording(folder, CheckpointSettings(), trainer.checkpointer.progress["time_total_s"])

    def close(self) -> None:
        """Releases the folder."""
        self._folder.close()

    def _lineage(self) -> Values:
        with suppress(OSError, ValueError):
            return json.loads((self._folder.path / LINEAGE).read_bytes())
        # A folder from before that file has only Tune's results to say which trial wrote it.
        path, own = self._folder.path, self._id
        results = list(read_lines(path / "result.json"))
        trial = results[-1].get("trial_id") if results else None
        return {"trial": own if own in path.name else trial, "origin": None, "settings": None}

    def _later(self) -> list[Path]:
        position = self._trainer.loop.position
        return [each for each in self._folder.checkpoints if int(each.name.partition("_")[2]) > position]

    def _is_behind(self) -> bool:
        rows = read_lines(self._folder.path / "metrics.jsonl")
        return any(row["env_steps"] + row.get(UPDATES, 0) > self._trainer.loop.position for row in rows)

    def _load_later(self) -> Path | None:
        """Loads the folder's latest intact checkpoint, if that is ahead of the trainer."""
        for path in reversed(self._later()):
            try:
                saved = Checkpoint(path, "training")
            except Damaged as error:
                self._trainer.event_log.note("checkpoint_damaged", str(error))
                self._folder.set_aside([path])
            else:
                self._trainer.hooks.load_checkpoint(saved)
                return path
        return None

    def _announce(self, saved: Path | None, abandoned: list[Path], is_same_trial: bool) -> None:
        steps = f"{self._trainer.env_steps:,} env steps"
        if not is_same_trial:
            message = f"This folder held another trial. The new one starts at {steps}."
        elif saved or self._restored:
            source = saved.name if saved else "the checkpoint that Tune gave"
            message = f"Resumed at {steps}, from {source}."
        else:
            message = f"The trial has no checkpoint, so it starts again at {steps}."
        if abandoned:
            message += f" Set aside as abandoned: {', '.join(each.name for each in abandoned)}."
        if saved or abandoned or not self._restored:
            self._trainer.event_log.note("resumed", message)
        else:  # a scheduler's pause, which loses nothing and may come at every iteration
            self._folder.log_event("resumed", message)


def _fingerprint(experiment: Values) -> int:
    """A checksum of the settings. It leaves out objects, whose text may hold an address that varies."""
    texts = [json.dumps(item) for item in experiment.items() if item[0] != "import_folders"]
    return zlib.crc32("".join(sorted(text for text in texts if UNSAVED not in text)).encode())
