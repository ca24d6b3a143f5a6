"""Making the folder of a trial in the user's own Tune script a run folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from marl.config.run_settings import CheckpointSettings
from marl.runs.folder import RunFolder
from marl.runs.recorder import Recorder

logger = logging.getLogger("marl")


class TrialRecord:
    def __init__(
        self, path: Path, algorithm: Any, experiment: Mapping[str, Any], working_folder: str
    ) -> None:
        self._folder, self._algorithm = RunFolder.adopt(path, experiment, working_folder), algorithm
        self._recorder: Recorder | None = None

    def begin(self, seconds: float) -> None:
        """Before each iteration. Only by the first is it known which checkpoint Tune has restored."""
        if self._recorder is None:
            steps = self._algorithm.env_steps
            self._folder.metrics.rewind(steps)
            later = [
                each for each in self._folder.checkpoints if int(each.name.removeprefix("step_")) > steps
            ]
            self._folder.set_aside(later, "abandoned")
            self._recorder = Recorder(self._folder, self._algorithm, CheckpointSettings(), seconds)

    def record(self, result: Mapping[str, Any]) -> None:
        assert self._recorder is not None
        self._recorder.record(result)

    def close(self) -> None:
        try:
            if self._recorder is not None:
                self._recorder.save()
        except Exception as error:  # the trial's processes must still end
            logger.warning("No last checkpoint could be saved: %s", error)
        self._folder.close()
