"""A sweep's folder: a run folder for each trial, and `sweep.json`, which lists them."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from marl.errors import ConfigError
from marl.experiments.experiment import Experiment, check_experiment
from marl.experiments.layers import nested
from marl.experiments.run_settings import Sweep
from marl.faults.files import replace_file
from marl.runs.folder import enter_working_folder, lock, marker, new_name, read_marker

FILE = "sweep.json"
FORMAT = 1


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
            then, now = check_experiment("", stored["experiment"]).to_json(), experiment.to_json()
            if differing := [key for key in now if key != "sweep" and then.get(key) != now[key]]:
                raise ConfigError(
                    f"{self.path} holds a sweep with another {', '.join(differing)}. Choose another --out, "
                    "or go on with `marl resume`."
                )
            self.trials = [Trial(**each) for each in stored["trials"]]
        elif self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise ConfigError(f"{self.path} is in use already. Choose another --out.")
        if not self.sweep.search:
            for values in itertools.product(*self.sweep.grid.values()):
                self.add(dict(zip(self.sweep.grid, values, strict=True)))

    @classmethod
    def create(cls, experiment: Experiment, out: Path | None) -> Self:
        return cls(out or new_name(f"{experiment.name}-sweep"), experiment)

    @classmethod
    def open(cls, path: Path) -> Self:
        stored = read_marker(path := path.expanduser().absolute(), FILE, FORMAT)
        enter_working_folder(stored)
        return cls(path, check_experiment(path.name, stored["experiment"]))

    def add(self, point: Mapping[str, Any]) -> None:
        """A trial for each seed that does not have one."""
        first = self.experiment.settings.seed or 0
        known = [trial.changes for trial in self.trials]
        for seed in range(first, first + self.sweep.seeds):
            if (changes := dict(point) if "seed" in point else {**point, "seed": seed}) not in known:
                self.trials.append(Trial(f"{len(self.trials):03d}_{_label(changes)}", changes))

    def experiment_of(self, changes: Mapping[str, Any]) -> Experiment:
        values = self.experiment.to_json() | {"sweep": None}
        # The algorithm first, since a change of it drops settings.
        ordered = sorted(changes.items(), key=lambda change: change[0] != "algorithm")
        try:
            return check_experiment(self.experiment.name, values, [nested(*change) for change in ordered])
        except ConfigError as error:
            raise ConfigError(f"The trial with {', '.join(_pairs(changes))}: {error}") from None

    def claim(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock(self.path)
            for trial in self.trials:
                if not trial.is_over:
                    trial.status, trial.problem = "waiting", ""
            self.save()
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.path}: {error.strerror}.") from None

    def save(self) -> None:
        facts = {"experiment": self.experiment.to_json(), "trials": list(map(asdict, self.trials))}
        replace_file(self.path / FILE, json.dumps(marker(FORMAT) | facts, indent=1))


def _pairs(changes: Mapping[str, Any]) -> Iterator[str]:
    return (
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in changes.items()
    )


def _label(changes: Mapping[str, Any]) -> str:
    """Short, and safe in a path and a shell."""
    text = "_".join(_pairs({key.rpartition(".")[2]: value for key, value in changes.items()}))
    return re.sub(r"[^\w.=+-]+", "-", text).encode()[:120].decode(errors="ignore")
