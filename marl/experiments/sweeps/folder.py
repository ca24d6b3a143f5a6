"""A sweep's folder: a run folder for each trial, and `sweep.json`, which lists them."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from marl.config.experiment import Experiment, check_experiment
from marl.config.layers import nested
from marl.config.run_settings import Sweep
from marl.errors import ConfigError
from marl.files import replace_file
from marl.runs.folder import enter_working_folder, lock, marker, new_name, read_marker
from marl.runs.former_settings import FORMER_VALUES, with_former_values
from marl.schema import documents

FILE, EXPERIMENT = "sweep.json", "experiment.yaml"
FORMAT = 2


@dataclass
class Trial:
    name: str  # of its folder
    changes: dict[str, Any]  # by dotted key, with its seed
    status: Literal["waiting", "running", "done", "stopped early", "failed"] = "waiting"
    env_steps: int = 0
    score: float | None = None
    problem: str = ""

    @property
    def is_over(self) -> bool:
        return self.status in ("done", "stopped early")

    @property
    def point(self) -> dict[str, Any]:
        return {key: value for key, value in self.changes.items() if key != "seed"}


class SweepFolder:
    def __init__(self, path: Path, experiment: Experiment) -> None:
        """Writes nothing yet. A folder that holds a sweep of the same experiment goes on."""
        self.path, self.experiment = path.expanduser().absolute(), experiment
        self.sweep, self.trials = experiment.run.sweep or Sweep(), list[Trial]()
        if (self.path / FILE).exists():
            stored = read_marker(self.path, FILE, FORMAT)
            earlier = _stored(self.path)
            kept = {key: earlier.given[key] for key in FORMER_VALUES if key in earlier.given}
            self.experiment = experiment = check_experiment(
                experiment.name, kept | experiment.given, (), experiment.places
            )
            then, now = (
                each.to_json() | {"sweep": None, "sweep.metric": (each.run.sweep or Sweep()).metric}
                for each in (earlier, experiment)
            )
            if differing := [key for key in now if then.get(key) != now[key]]:
                raise ConfigError(
                    f"{self.path} holds a sweep with another {', '.join(differing)}. Choose another --out, "
                    "or go on with `marl resume`."
                )
            self.trials = [Trial(**each) for each in stored["trials"]]
        elif self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise ConfigError(f"{self.path} is in use already. Choose another --out.")
        if self.sweep.search:
            for trial in list(self.trials):  # there may be more seeds now
                self.add(
                    {key: trial.changes[key] for key in self.sweep.search}
                    if self.sweep.search.keys() <= trial.changes.keys()
                    else trial.changes
                )
        else:
            for values in itertools.product(*self.sweep.grid.values()):
                self.add(dict(zip(self.sweep.grid, values, strict=True)))

    @classmethod
    def create(cls, experiment: Experiment, out: Path | None) -> Self:
        return cls(out or new_name(f"{experiment.name}-sweep"), experiment)

    @classmethod
    def open(cls, path: Path) -> Self:
        stored = read_marker(path := path.expanduser().absolute(), FILE, FORMAT)
        enter_working_folder(stored)
        return cls(path, _stored(path))

    def add(self, point: Mapping[str, Any]) -> None:
        """A trial for each seed that does not have one."""
        if json.loads(json.dumps(point, default=repr)) != point:
            raise ConfigError(f"A swept value must be plain JSON, with text for keys: {dict(point)}.")
        first = self.experiment.settings.seed or 0
        known = [trial.changes for trial in self.trials]
        for seed in range(first, first + self.sweep.seeds):
            if (changes := dict(point) if "seed" in point else {**point, "seed": seed}) not in known:
                self.trials.append(Trial(f"{len(self.trials):03d}_{_label(changes)}", changes))

    def experiment_of(self, changes: Mapping[str, Any]) -> Experiment:
        values = self.experiment.given | {"sweep": None}
        # The algorithm first, since a change of it drops settings.
        ordered = sorted(changes.items(), key=lambda change: change[0] != "algorithm")
        try:
            return check_experiment(self.experiment.name, values, [nested(*change) for change in ordered])
        except ConfigError as error:
            named = [".".join(keys) for keys in getattr(error, "problems", {}).values()]
            lines = [
                self.experiment.places.get(("sweep", way, key)) for key in named for way in ("grid", "search")
            ]
            place = "".join(f"{each}: " for each in list(filter(None, lines))[:1])
            raise ConfigError(f"{place}The trial with {', '.join(_pairs(changes))}: {error}") from None

    def claim(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock(self.path)
            for trial in self.trials:
                if not trial.is_over:
                    trial.status, trial.problem = "waiting", ""
            replace_file(self.path / EXPERIMENT, documents.dump(self.experiment.given))
            self.save()
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.path}: {error.strerror}.") from None

    def save(self) -> None:
        facts = {"trials": list(map(asdict, self.trials))}
        replace_file(self.path / FILE, json.dumps(marker(FORMAT) | facts, indent=1))


def _stored(path: Path) -> Experiment:
    values, places = documents.read(path / EXPERIMENT)
    if read_marker(path, FILE, FORMAT)["format"] == 1:  # its new trials must be like its old ones
        values = with_former_values(values)
    return check_experiment(path.name, values, (), places)


def _pairs(changes: Mapping[str, Any]) -> Iterator[str]:
    return (
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in changes.items()
    )


def _label(changes: Mapping[str, Any]) -> str:
    """Short, and safe in a path and a shell."""
    text = "_".join(_pairs({key.rpartition(".")[2]: value for key, value in changes.items()}))
    return re.sub(r"[^\w.=+-]+", "-", text).encode()[:120].decode(errors="ignore")
