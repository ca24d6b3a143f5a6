"""Finding runs, and gathering those that differ only in their seeds."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from marl.errors import ConfigError
from marl.files import read_lines
from marl.runs.folder import MARKER, read_config, read_run
from marl.runs.metrics_log import numbers

logger = logging.getLogger("marl")
INCIDENTAL = ("seed", "import_folders", "sweep", "checkpoint_every_s", "keep_checkpoints")
LONGEST_LABEL = 70


@dataclass
class Run:
    name: str
    path: Path
    seed: int | None
    settings: dict[str, str]  # by dotted key, as text
    rows: list[dict[str, float]]  # of metrics.jsonl, by keys such as `metrics/mpjpe_mm`
    events: list[dict[str, Any]]
    placement: dict[str, Any]
    evaluation: dict[str, Any]

    @property
    def env_steps(self) -> int:
        return int(self.rows[-1]["env_steps"]) if self.rows else 0

    def series(self, key: str, along: str = "env_steps") -> np.ndarray:
        """`[2, points]`."""
        return (
            np.array([(row[along], row[key]) for row in self.rows if key in row and along in row])
            .reshape(-1, 2)
            .T
        )


@dataclass
class Variant:
    label: str
    runs: list[Run]

    @property
    def doubts(self) -> list[str]:
        """What makes its runs a poor sample."""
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
        return found


def find_runs(folders: Sequence[Path]) -> list[Run]:
    paths: dict[Path, None] = {}
    for folder in [each.expanduser() for each in folders]:
        if not (found := list(_run_folders(folder))):
            problem = "holds no run" if folder.exists() else "does not exist"
            raise ConfigError(f"{folder} {problem}. Give run folders, or folders that hold them.")
        paths |= dict.fromkeys(each.resolve() for each in found)
    top, runs = Path(os.path.commonpath([path.parent for path in paths])), []
    for path in paths:
        try:
            runs.append(_read(path, str(path.relative_to(top))))
        except ConfigError as error:
            if len(paths) == 1:
                raise
            logger.warning("Left out: %s", error)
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
    telling = [
        key for key in differing if len({run.settings[key] for run in runs if key in run.settings}) > 1
    ]
    variants: list[Variant] = []
    for members in alike.values():
        first = members[0]
        label = ", ".join(f"{key}={first.settings[key]}" for key in telling if key in first.settings)
        if not label or len(label) > LONGEST_LABEL or label in [each.label for each in variants]:
            label = first.name + f" and {len(members) - 1} more" * (len(members) > 1)
        variants.append(Variant(label, members))
    return variants, differing


def _run_folders(top: Path) -> Iterator[Path]:
    """Not those inside a run, such as its first stage."""
    seen = set()
    for folder, inner, files in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link may lead back
            inner.clear()
            continue
        seen.add(real)
        inner[:] = [] if MARKER in files else sorted(name for name in inner if not name.startswith("."))
        if MARKER in files:
            yield Path(folder)


def _read(path: Path, name: str) -> Run:
    read_run(path)
    config = read_config(path).values
    values = {key: value for key, value in config.items() if key not in INCIDENTAL}
    rows = [dict(numbers(row)) for row in read_lines(path / "metrics.jsonl")]
    placement, evaluation = (_document(path / f"{each}.json") for each in ("placement", "evaluation"))
    rows = [row for row in rows if "env_steps" in row]
    return Run(
        name,
        path,
        config.get("seed"),
        dict(_flat(values)),
        rows,
        read_lines(path / "events.jsonl"),
        placement,
        evaluation,
    )


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            value = int(value) if isinstance(value, float) and value.is_integer() else value  # 1.0 is 1
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _document(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}
