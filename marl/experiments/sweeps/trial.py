"""One trial of a sweep: an ordinary run, which Tune steps through."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from ray import tune

from marl.config.experiment import Experiment
from marl.experiments import training
from marl.experiments.resuming import Resumption
from marl.files import read_lines
from marl.processes.events import text_of
from marl.runs.folder import RunFolder
from marl.runs.metrics_log import numbers
from marl.schema import secret_store
from marl.schema.section import Values


def changes_of(config: Values) -> Values:
    """The settings in a Tune trial's config, which also has the trial's name."""
    return {key: value for key, value in config.items() if key != "trial"}


class SweepTrial(tune.Trainable):
    """A run as a Tune trainable. It resumes from its run folder, not from a checkpoint of Tune's."""

    def setup(
        self,
        config: Values,
        folder: Path,
        experiment_of: Callable[[Values], Experiment],
        working_folder: str,
        metric: str,
        secrets: secret_store.Secrets | None = None,
    ) -> None:
        """Checks the trial's experiment. Its run starts at the first step."""
        secret_store.hold(secrets or {})  # this node may not see the driver's file
        if os.path.isdir(working_folder):
            os.chdir(working_folder)
        self._path, self._metric, self._latest = folder / config["trial"], metric, Values()
        self._rows = self._run(experiment_of(changes_of(config)))

    def step(self) -> Values:
        """The numbers of one more iteration. A failure is returned, to avoid Tune's long traceback."""
        try:
            row = next(self._rows)
        except StopIteration:
            return self._latest | {"done": True, "outcome": "done"}
        except Exception as error:
            return self._latest | {"done": True, "outcome": "failed", "problem": text_of(error)}
        has_score = self._note(row or {})
        # ASHA must not cut a trial that has only its final evaluation left.
        is_ranked = has_score and row and not self._stop.reached(row["env_steps"], row["seconds"])
        return self._latest | ({"race_score": self._latest["score"]} if is_ranked else {})

    def cleanup(self) -> None:
        """Ends the run, which leaves a checkpoint."""
        self._rows.close()
        # Ray now ends the process by an exception, which Python would print if it met a finaliser.
        sys.unraisablehook = lambda unraisable: None

    def _note(self, row: Mapping[str, object]) -> bool:
        """Keeps a row's numbers, and returns whether it has the score. Not every row has one."""
        found = dict(numbers(row))
        score = found.get(self._metric, self._latest.get("score"))
        self._latest = found | ({} if score is None else {"score": score})
        return self._metric in found

    def _run(self, experiment: Experiment) -> training.Rows:
        sys.path[:0] = experiment.run.import_folders
        resumed = (self._path / "run.json").exists()
        folder = RunFolder.open(self._path) if resumed else RunFolder.create(experiment.to_json(), self._path)
        with closing(folder):
            resumption = Resumption.of(folder, [], local=False) if resumed else None
            running = resumption.experiment if resumption else experiment
            self._stop = running.run.stop
            for row in read_lines(self._path / "metrics.jsonl"):  # it may have no training left
                self._note(row)
            with training.noting_failure(folder, resumed):
                yield from training.iterations(running, folder, training.Display(), resumption)
