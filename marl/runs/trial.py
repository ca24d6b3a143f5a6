"""Making the folder of a trial in the user's own Tune script a run folder."""

from pathlib import Path

from marl.config.run_settings import CheckpointSettings
from marl.runs.folder import RunFolder
from marl.runs.recorder import Recorder, Trainer
from marl.runs.results import IterationResult
from marl.schema.section import Values


class TrialRecord:
    """Keeps a Tune trial's folder as a run folder."""

    def __init__(self, path: Path, algorithm: Trainer, experiment: Values, working_folder: str) -> None:
        self._folder, self._algorithm = RunFolder.adopt(path, experiment, working_folder), algorithm
        self._recorder: Recorder | None = None

    def begin(self, seconds: float) -> None:
        """Starts recording, if it has not. Only at the first iteration is it known what Tune restored."""
        if self._recorder is None:
            steps = self._algorithm.env_steps
            self._folder.metrics.rewind(steps)
            later = [each for each in self._folder.checkpoints if int(each.name.partition("_")[2]) > steps]
            self._folder.set_aside(later, "abandoned")
            self._recorder = Recorder(self._folder, self._algorithm, CheckpointSettings(), seconds)

    def record(self, result: IterationResult) -> None:
        """Logs an iteration, and saves a checkpoint if one is due."""
        assert self._recorder is not None
        self._recorder.record(result)

    def close(self) -> None:
        """Saves a last checkpoint if it can, and releases the folder."""
        if self._recorder is not None:
            self._recorder.save_or_warn()
        self._folder.close()
