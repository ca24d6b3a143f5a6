"""`loggers`: a run's metrics in Weights & Biases or MLflow."""

import importlib
import re
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from marl.config.experiment import Experiment
from marl.errors import ConfigError
from marl.files import replace_file
from marl.processes.events import cause_of
from marl.runs.checkpoint import plain
from marl.runs.event_log import EventLog
from marl.runs.metrics_log import numbers
from marl.runs.results import MetricsRow
from marl.schema.secret_store import hidden
from marl.schema.section import Values

MLFLOW_BATCH = 100  # the most parameters that it takes in one call


class WandbRun:
    """A run in Weights & Biases. `options` are for `wandb.init`."""

    def __init__(self, folder: Path, id: str | None, settings: Values, **options: object) -> None:
        own = {"project": "marl", "name": folder.name, "dir": str(folder / "logs"), "config": settings}
        own |= {"id": id or uuid.uuid4().hex, "resume": "allow"}
        self._run = importlib.import_module("wandb").init(**own | options)
        # W&B's own step counter cannot go back to a checkpoint.
        self._run.define_metric("*", step_metric="env_steps")
        self.id = self._run.id

    def log(self, values: dict[str, float], env_steps: int) -> None:
        """Adds an iteration."""
        self._run.log(values)

    def close(self, failed: bool) -> None:
        """Ends the run."""
        self._run.finish(exit_code=int(failed))


class MlflowRun:
    """A run in MLflow."""

    def __init__(
        self,
        folder: Path,
        id: str | None,
        settings: Values,
        *,
        tracking_uri: str | None = None,
        experiment_name: str = "marl",
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._mlflow: Any = importlib.import_module("mlflow")
        self._client = client = self._mlflow.MlflowClient(tracking_uri)
        texts = {key: str(each)[:500] for key, each in settings.items()}
        if id is None:
            found = client.get_experiment_by_name(experiment_name)
            experiment = found.experiment_id if found else client.create_experiment(experiment_name)
            id = client.create_run(experiment, tags=tags, run_name=folder.name).info.run_id
            params = [self._mlflow.entities.Param(*each) for each in texts.items()]
            for start in range(0, len(params), MLFLOW_BATCH):
                client.log_batch(id, params=params[start : start + MLFLOW_BATCH])
        else:  # its parameters cannot change
            known = client.get_run(id).data
            for key, text in texts.items():
                if known.tags.get(f"resumed.{key}", known.params.get(key)) != text:
                    client.set_tag(id, f"resumed.{key}", text)
        self.id = id

    def log(self, values: dict[str, float], env_steps: int) -> None:
        """Adds an iteration."""
        now, metric = int(1000 * time.time()), self._mlflow.entities.Metric
        metrics = [
            metric(re.sub(r"[^\w./ -]", "_", key), each, now, env_steps) for key, each in values.items()
        ]
        self._client.log_batch(self.id, metrics=metrics)

    def close(self, failed: bool) -> None:
        """Ends the run."""
        self._client.set_terminated(self.id, "FAILED" if failed else "FINISHED")


Tracker = WandbRun | MlflowRun
KINDS: dict[str, Callable[..., Tracker]] = {"wandb": WandbRun, "mlflow": MlflowRun}


class Trackers:
    """A run's loggers. One that fails during training loses its points, but the run continues."""

    def __init__(self, folder: Path, log: EventLog) -> None:
        self._folder, self._log, self._runs = folder, log, dict[str, Tracker]()

    def open(self, experiment: Experiment) -> None:
        """Starts each logger's run, or resumes the run of an earlier launch."""
        for name, options in experiment.run.loggers.items():
            if name not in KINDS or options is None:  # TensorBoard's file is always written
                continue
            note = self._folder / f"{name}.id"
            id = note.read_text() if note.exists() else None
            settings = hidden(plain(experiment.to_json()))
            try:
                self._runs[name] = KINDS[name](self._folder, id, settings, **options)
            except Exception as error:
                raise ConfigError(f"loggers.{name} could not start. {cause_of(error)}") from error
            replace_file(note, self._runs[name].id)

    def log(self, row: MetricsRow) -> None:
        """Gives each logger an iteration."""
        for name, run in self._runs.items():
            try:
                run.log(dict(numbers(row)), row["env_steps"])
            except Exception as error:
                self._log.note("logger_failed", f"{name} has missed an iteration. {cause_of(error)}")

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for run in self._runs.values():
            with suppress(Exception):
                run.close(failed=kind is not None and issubclass(kind, Exception))
