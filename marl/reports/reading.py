"""Finding runs, and gathering those that differ only in their seeds."""

import json
import logging
import math
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from marl.errors import ConfigError
from marl.files import Json, local_path, read_lines
from marl.runs.folder import MARKER, read_config, read_marker
from marl.runs.metrics_log import numbers
from marl.runs.results import caution_of
from marl.schema import secrets
from marl.schema.secret_store import revealed

logger = logging.getLogger("marl")
INCIDENTAL = (
    "seed",
    "import_folders",
    "ship_files",
    "sweep",
    "checkpoint_every_s",
    "keep_checkpoints",
    "loggers",
    "best_by",
    "video_every_env_steps",
)
LONGEST_LABEL = 70
# A resume that changes only these is still the same experiment.
PRACTICAL = (*INCIDENTAL, "stop", "local", "address", "final_evaluation_episodes")


@dataclass
class Run:
    """What a report reads of one run folder."""

    name: str
    path: Path
    seed: int | None
    settings: dict[str, str]  # by dotted key, as text
    columns: dict[str, np.ndarray]  # of metrics.jsonl, by keys such as `metrics/mpjpe_mm`; NaN for a gap
    events: list[Json]
    placement: Json
    evaluation: Json

    @property
    def env_steps(self) -> int:
        """The env steps of its last logged iteration."""
        return int(self.columns["env_steps"][-1]) if self.columns else 0

    def series(self, key: str, along: str = "env_steps") -> np.ndarray:
        """The values of `along` and of `key` in the rows that have both: `[2, points]`."""
        if not {along, key} <= self.columns.keys():
            return np.zeros((2, 0))
        points = np.array([self.columns[along], self.columns[key]])
        return points[:, ~np.isnan(points).any(0)]


@dataclass
class Variant:
    """Runs that differ only in their seeds."""

    label: str
    runs: list[Run]

    @property
    def doubts(self) -> list[str]:
        """Warnings about its runs: repeated seeds, unequal lengths, failed episodes and changed settings."""
        seeds, ends = Counter(run.seed for run in self.runs), [run.env_steps for run in self.runs]
        found = [
            f"Seed {seed} ran {count} times, so the interval is too narrow."
            for seed, count in seeds.items()
            if count > 1 and seed is not None
        ]
        if min(ends) < 0.8 * max(ends):
            found.append(
                f"Its runs ended between {min(ends):,} and {max(ends):,} env steps. "
                "Scores mix those ends, and curves stop at the first."
            )
        for run in self.runs:
            if caution := caution_of(run.evaluation):
                found.append(f"Of the final episodes of seed {run.seed}, {caution}.")
            for event in run.events:
                keys = ", ".join(
                    key for key in event.get("changes", ()) if key.split(".")[0] not in PRACTICAL
                )
                if keys and (steps := event.get("env_steps")):
                    found.append(f"{run.name} had another {keys} until {steps:,} env steps.")
        return found


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """The runs in and under `folders`. Of several, one that cannot be read is left out with a warning."""
    paths: dict[Path, None] = {}
    for folder in map(local_path, folders):
        if not (found := list(_run_folders(folder))):
            problem = "holds no run" if folder.exists() else "does not exist"
            raise ConfigError(f"{folder} {problem}. Give run folders, or folders that hold them.")
        paths |= dict.fromkeys(each.resolve() for each in found)
    top, runs = Path(os.path.commonpath([path.parent for path in paths])), []
    met: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for path in paths:
        try:
            runs.append(_read(path, str(path.relative_to(top)), met))
        except ConfigError as error:
            if len(paths) == 1:
                raise
            logger.warning("Left out: %s", secrets.scrubbed(str(error)))
    if not runs:
        raise ConfigError("None of the runs can be read.")
    return runs


def gather(runs: Sequence[Run]) -> tuple[list[Variant], list[str]]:
    """The variants, and the keys in which they differ."""
    alike = defaultdict(list)
    for run in runs:
        alike[json.dumps(run.settings, sort_keys=True)].append(run)
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]
    # A key that one algorithm lacks says no more than its name does.
    telling = [key for key in keys if len({run.settings[key] for run in runs if key in run.settings}) > 1]
    variants: list[Variant] = []
    for members in alike.values():
        first = members[0]
        label = ", ".join(f"{key}={first.settings[key]}" for key in telling if key in first.settings)
        if not label or len(label) > LONGEST_LABEL or label in [each.label for each in variants]:
            label = f"{first.name} and {len(members) - 1} more" if len(members) > 1 else first.name
        variants.append(Variant(label, members))
    return variants, differing


def _run_folders(top: Path) -> Iterator[Path]:
    """The run folders under `top`, but not those inside a run, such as its first stage."""
    seen = set()
    for folder, inner, files in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link may lead back
            inner.clear()
            continue
        seen.add(real)
        inner[:] = [] if MARKER in files else sorted(name for name in inner if not name.startswith("."))
        if MARKER in files:
            yield Path(folder)


def _read(path: Path, name: str, met: dict[tuple[str, ...], list[str]]) -> Run:
    """A run, without its secrets. `met` has each key's secrets in the runs so far."""

    def numbered(secret: object, keys: tuple[str, ...]) -> str:
        if secret == secrets.MASK:
            return secrets.MASK
        if str(secret) not in met[keys]:
            met[keys].append(str(secret))
        return f"<secret {met[keys].index(str(secret)) + 1}>"

    read_marker(path)
    config = revealed(read_config(path).values, needed=False)
    compared = {key: value for key, value in config.items() if key not in INCIDENTAL}
    shown = secrets.replaced(secrets.without_passwords(compared), numbered)
    settings, own = dict(_flat(shown)), secrets.secrets_of(config)
    columns = _columns(read_lines(path / "metrics.jsonl"))
    # Earlier releases left secrets in these too.
    events = [
        event | {"message": secrets.scrubbed(str(event.get("message", "")), own)}
        for event in read_lines(path / "events.jsonl")
    ]
    name = _name_without(name, own)
    placement, evaluation = _document(path / "placement.json"), _document(path / "evaluation.json")
    return Run(name, path, config.get("seed"), settings, columns, events, placement, evaluation)


def _name_without(name: str, own: Iterable[str]) -> str:
    """A trial's folder may be named after a swept secret, with other punctuation and cut short."""
    for secret in sorted(own, key=len, reverse=True):
        letters = "".join(re.findall(r"[^\W_]", secret))[: len(name)]
        for length in range(len(letters), secrets.SHORTEST - 1, -1):
            end = "" if length == len(letters) else r"(?=[\W_]*(/|$)|_\d{4}-)"  # Tune adds the date
            if letters[:length] in re.sub(r"[\W_]", "", name):
                name = re.sub(r"[\W_]*".join(letters[:length]) + end, secrets.MASK, name)
                break
    return name


def _columns(lines: Iterable[Json]) -> dict[str, np.ndarray]:
    """The metrics by column, since a dict for each line would take ten times the memory."""
    found: dict[str, array[float]] = defaultdict(lambda: array("d"))
    count = 0
    for row in (dict(numbers(line)) for line in lines):
        if "env_steps" in row:
            for key, value in row.items():
                if gap := count - len(column := found[key]):
                    column.extend([math.nan] * gap)
                column.append(value)
            count += 1
    return {key: np.append(column, [math.nan] * (count - len(column))) for key, column in found.items()}


def _flat(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            value = int(value) if isinstance(value, float) and value.is_integer() else value  # 1.0 is 1
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _document(file: Path) -> Json:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}
