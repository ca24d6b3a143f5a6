"""One trial of a sweep: an ordinary run, which Tune steps through."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import tune

from marl.config.experiment import Experiment
from marl.experiments import training
from marl.experiments.resuming import Resumption
from marl.files import read_lines
from marl.processes.events import text_of
from marl.runs.folder import RunFolder
from marl.runs.metrics_log import numbers


class Silent:
    """A trial's folder has it all, and the sweep shows a line for each."""

    def started(self, placement: Mapping[str, Any], team: str) -> None: ...
    def progressed(self, row: Mapping[str, Any]) -> None: ...
    def scored(self, scores: Mapping[str, Any]) -> None: ...
    def say(self, text: str) -> None: ...


class SweepTrial(tune.Trainable):
    """It goes on from its run folder, not from a checkpoint of Tune's."""

    def setup(
        self, config: dict[str, Any], folder: Path, experiment_of: Any, working_folder: str, metric: str
    ) -> None:
        if os.path.isdir(working_folder):
            os.chdir(working_folder)
        self._path, self._metric, self._latest = folder / config["trial"], metric, dict[str, Any]()
        self._rows = self._run(experiment_of({key: value for key, value in config.items() if key != "trial"}))

    def step(self) -> dict[str, Any]:
        """A failure is a result: Tune would print a page for it."""
        try:
            row = next(self._rows)
        except StopIteration:
            return self._latest | {"done": True, "outcome": "done"}
        except Exception as error:
            return self._latest | {"done": True, "outcome": "failed", "problem": text_of(error)}
        fresh = self._take(row or {})
        # ASHA must not cut a trial that has only its final evaluation left.
        racing = fresh and row and not self._stop.reached(row["env_steps"], row["seconds"])
        return self._latest | ({"race_score": self._latest["score"]} if racing else {})

    def cleanup(self) -> None:
        self._rows.close()

    def _take(self, row: Mapping[str, Any]) -> bool:
        """Whether the row has a score. An evaluation's is not in every one."""
        found = dict(numbers(row))
        score = found.get(self._metric, self._latest.get("score"))
        self._latest = found | ({} if score is None else {"score": score})
        return self._metric in found

    def _run(self, experiment: Experiment) -> training.Rows:
        sys.path[:0] = experiment.run.import_folders
        resumed = (self._path / "run.json").exists()
        folder = RunFolder.open(self._path) if resumed else RunFolder.create(experiment.to_json(), self._path)
        try:
            resumption = Resumption.of(folder, [], local=False) if resumed else None
            running = resumption.experiment if resumption else experiment
            self._stop = running.run.stop
            for row in read_lines(self._path / "metrics.jsonl"):  # it may have no training left
                self._take(row)
            with training.accounted(folder, resumed):
                yield from training.iterations(running, folder, Silent(), resumption)
        finally:
            folder.close()
