"""A sweep's folder: a run folder for each trial, and `sweep.json`, which lists them."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from marl.config import files
from marl.config.experiment import Experiment, check_experiment, settings_class_of
from marl.config.layers import algorithm_of, nested
from marl.config.migrations import first_sweep_format, upgrade_sweep, upgrade_trial
from marl.config.run_settings import Sweep
from marl.errors import ConfigError
from marl.files import Json, local_path, replace_file
from marl.runs.folder import enter_working_folder, lock, marker, read_marker
from marl.schema.secret_store import hidden, revealed
from marl.schema.secrets import PLACEHOLDER
from marl.schema.section import Values

FILE, EXPERIMENT = "sweep.json", "experiment.yaml"
FORMAT = 5
Status = Literal["waiting", "running", "done", "stopped early", "failed"]


@dataclass
class Trial:
    """One run of a sweep, as `sweep.json` lists it."""

    name: str  # of its folder
    changes: Values  # by dotted key, with its seed
    status: Status = "waiting"
    env_steps: int = 0
    score: float | None = None
    problem: str = ""

    @property
    def is_over(self) -> bool:
        """Whether it needs no more training. One that failed is tried again."""
        return self.status in ("done", "stopped early")

    @property
    def point(self) -> Values:
        """Its changes for display, without the seed or secrets."""
        return hidden({key: value for key, value in self.changes.items() if key != "seed"})


class SweepFolder:
    """A sweep and its trials. Nothing is written before `claim`. One stored at `path` is resumed."""

    def __init__(self, path: Path, experiment: Experiment) -> None:
        self.path, self.experiment = local_path(path).absolute(), experiment
        self.sweep, self.trials = experiment.run.sweep or Sweep(), list[Trial]()
        self._first_format = FORMAT  # new trials get this format's defaults, to match the old ones
        if (self.path / FILE).exists():
            self._continue_stored()
        elif self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise ConfigError(f"{self.path} is in use already. Choose another --out.")
        if search := self.sweep.search:
            for point in [trial.changes for trial in self.trials]:  # there may be more seeds now
                self.add({key: point[key] for key in search} if search.keys() <= point.keys() else point)
        else:
            for values in itertools.product(*self.sweep.grid.values()):
                self.add(dict(zip(self.sweep.grid, values, strict=True)))

    @classmethod
    def open(cls, path: Path) -> Self:
        """A stored sweep. This moves to the working folder of its launch."""
        path = path.expanduser().absolute()
        enter_working_folder(read_marker(path, FILE, FORMAT))
        return cls(path, _stored(path))

    def add(self, point: Values) -> None:
        """Adds a trial of `point` for each seed that does not have one."""
        if json.loads(json.dumps(point, default=repr)) != point:
            raise ConfigError(f"A swept value must be plain JSON, with text for keys: {dict(point)}.")
        first = self.experiment.settings.seed or 0
        known = [trial.changes for trial in self.trials]
        for seed in range(first, first + self.sweep.seeds):
            if (changes := dict(point) if "seed" in point else {**point, "seed": seed}) not in known:
                self.trials.append(Trial(f"{len(self.trials):03d}_{_label(changes)}", changes))

    def experiment_of(self, changes: Values) -> Experiment:
        """The checked experiment of the trial with these changes."""
        values = self.experiment.given | {"sweep": None}
        # The algorithm first, since a change of it drops settings.
        ordered = sorted(changes.items(), key=lambda change: change[0] != "algorithm")
        try:
            kind = settings_class_of(algorithm_of(values, changes), self.experiment.run.import_folders)
            values = upgrade_trial(values, kind, self._first_format)
            return check_experiment(self.experiment.name, values, [nested(*change) for change in ordered])
        except ConfigError as error:
            named = [".".join(keys) for keys in getattr(error, "problems", {}).values()]
            swept = [("sweep", way, key) for key in named for way in ("grid", "search")]
            place = next((f"{line}: " for line in map(self.experiment.places.get, swept) if line), "")
            shown = ", ".join(_pairs(hidden(changes)))
            raise ConfigError(f"{place}The trial with {shown}: {error}") from None

    def claim(self) -> None:
        """Locks and writes the folder, and queues every trial that is not over."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock(self.path)
            for trial in self.trials:
                if not trial.is_over:
                    trial.status, trial.problem = "waiting", ""
            replace_file(self.path / EXPERIMENT, files.dump(hidden(self.experiment.given)))
            self.save()
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.path}: {error.strerror}.") from None

    def save(self) -> None:
        """Replaces `sweep.json`."""
        trials = [asdict(trial) | {"changes": hidden(trial.changes)} for trial in self.trials]
        facts = {"first_format": self._first_format, "trials": trials}
        replace_file(self.path / FILE, json.dumps(marker(FORMAT) | facts, indent=1))

    def _continue_stored(self) -> None:
        """Takes over the trials that are at `path`, unless they are another experiment's."""
        stored: Json = dict(read_marker(self.path, FILE, FORMAT))
        self._first_format = first_sweep_format(stored)
        then, now = (
            each.to_json()
            | {"sweep": None, "loggers": None, "sweep.metric": (each.run.sweep or Sweep()).metric}
            for each in (_stored(self.path), self.experiment)
        )
        if differing := [key for key in now if then.get(key) != now[key]]:
            cure = "Choose another --out, or continue with `marl resume`."
            raise ConfigError(f"{self.path} holds a sweep with another {', '.join(differing)}. {cure}")
        self.trials = [Trial(**each | {"changes": revealed(each["changes"])}) for each in stored["trials"]]


def _stored(path: Path) -> Experiment:
    values, places = files.read(path / EXPERIMENT)
    return check_experiment(path.name, upgrade_sweep(values), (), places)


def _pairs(changes: Values) -> Iterator[str]:
    for key, value in changes.items():
        yield f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"


def _label(changes: Values) -> str:
    """A trial's changes, short and safe in a path and a shell."""
    text = "_".join(_pairs({key.rpartition(".")[2]: value for key, value in hidden(changes).items()}))
    text = PLACEHOLDER.sub(r"secret-\1", text)
    return re.sub(r"[^\w.=+-]+", "-", text).encode()[:120].decode(errors="ignore")
