"""`loggers`: a run's metrics in Weights & Biases or MLflow."""

import importlib
import queue
import re
import threading
import uuid
import zlib
from collections import deque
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
MLFLOW_LONGEST_NAME = 250
MOST_WAITING, CLOSING_WAIT_S = 10_000, 30
Point = tuple[dict[str, float], int]  # an iteration's numbers, and its env steps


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
            client.update_run(id, status="RUNNING")
            for key, text in texts.items():
                earlier = known.tags.get(f"resumed.{key}", known.params.get(key))
                if _whole(str(earlier)) != _whole(text) or earlier is None:
                    client.set_tag(id, f"resumed.{key}", text)
        self.id = id

    def log(self, values: dict[str, float], env_steps: int) -> None:
        """Adds an iteration."""
        ended, metric = int(1000 * values["time"]), self._mlflow.entities.Metric
        metrics = [metric(_mlflow_name(key), each, ended, env_steps) for key, each in values.items()]
        self._client.log_batch(self.id, metrics=metrics)

    def close(self, failed: bool) -> None:
        """Ends the run."""
        self._client.set_terminated(self.id, "FAILED" if failed else "FINISHED")


Tracker = WandbRun | MlflowRun
KINDS: dict[str, Callable[..., Tracker]] = {"wandb": WandbRun, "mlflow": MlflowRun}


class _Sender:
    """Feeds one logger from a thread, so that a service that is slow or down never holds up training."""

    def __init__(self, name: str, run: Tracker) -> None:
        self._name, self._run = name, run
        self._rows = queue.SimpleQueue[Point | bool]()  # and last, whether the run has failed
        self.problems: deque[str] = deque()
        # A daemon, since a request that hangs must not keep the process alive.
        self._thread = threading.Thread(target=self._send, name=f"marl-{name}", daemon=True)
        self._thread.start()

    def add(self, row: MetricsRow) -> None:
        """Queues an iteration, unless too many are waiting."""
        if self._rows.qsize() < MOST_WAITING:
            self._rows.put((dict(numbers(row)), row["env_steps"]))
        else:
            self.problems.append(
                f"{self._name} has missed an iteration, since it is {MOST_WAITING:,} behind."
            )

    def close(self, failed: bool) -> None:
        """Sends what is waiting and ends the logger's run, or gives up after CLOSING_WAIT_S."""
        self._rows.put(failed)
        self._thread.join(CLOSING_WAIT_S)
        if self._thread.is_alive():
            self.problems.append(
                f"{self._name} has not caught up in {CLOSING_WAIT_S} s, and may lack the last iterations. "
                "metrics.jsonl has them all."
            )

    def _send(self) -> None:
        while not isinstance(row := self._rows.get(), bool):
            try:
                self._run.log(*row)
            except Exception as error:
                self.problems.append(f"{self._name} has missed an iteration. {cause_of(error)}")
        with suppress(Exception):
            self._run.close(failed=row)


class Trackers:
    """A run's loggers. One that fails during training loses its points, but the run continues."""

    def __init__(self, folder: Path, log: EventLog) -> None:
        self._folder, self._log, self._senders = folder, log, list[_Sender]()

    def open(self, experiment: Experiment) -> None:
        """Starts each logger's run, or resumes the run of an earlier launch."""
        for name, options in experiment.run.loggers.items():
            if name not in KINDS or options is None:  # TensorBoard's file is always written
                continue
            note = self._folder / f"{name}.id"
            id = note.read_text() if note.exists() else None
            settings = _without_env_vars(hidden(plain(experiment.to_json())))
            try:
                run = KINDS[name](self._folder, id, settings, **options)
            except Exception as error:
                cure = f"To train without it, give loggers.{name}=null."
                cure += f" If its run was deleted there, delete {note}." if id else ""
                raise ConfigError(f"loggers.{name} could not start. {cause_of(error)} {cure}") from error
            self._senders.append(_Sender(name, run))
            replace_file(note, run.id)

    def log(self, row: MetricsRow) -> None:
        """Gives each logger an iteration, without waiting for it."""
        for sender in self._senders:
            sender.add(row)
            self._report(sender)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for sender in self._senders:
            sender.close(failed=kind is not None and issubclass(kind, Exception))
            self._report(sender)

    def _report(self, sender: _Sender) -> None:
        while sender.problems:
            self._log.note("logger_failed", sender.problems.popleft())


def _without_env_vars(settings: Values) -> Values:
    """The settings less `env_vars`, which may hold what no rule recognises as a secret."""
    return {
        key: _without_env_vars(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if "env_vars" not in str(key).split(".")  # a sweep's keys are dotted
    }


def _whole(text: str) -> str:
    """The text with 600.0 as 600, since a default comes back from config.yaml as a float."""
    return re.sub(r"(?<=\d)\.0\b", "", text)


def _mlflow_name(key: str) -> str:
    """A name that MLflow takes: a plain relative path. It refuses a whole iteration for any other."""
    parts = re.sub(r"[^\w./ -]", "_", key).split("/")
    name = "/".join(part if part.strip(".") and not part.startswith("..") else f"_{part}" for part in parts)
    if len(name) > MLFLOW_LONGEST_NAME:
        return f"{name[: MLFLOW_LONGEST_NAME - 9]}_{zlib.crc32(key.encode()):08x}"
    return name
