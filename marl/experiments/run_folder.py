"""The run folder: what a run leaves behind. docs/runs.md describes it."""

import json
import math
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import marl
from marl.errors import ConfigError
from marl.experiments import yaml_files
from marl.experiments.experiment import Experiment

FORMAT = 1
KEPT_CHECKPOINTS = 3


class RunFolder:
    def __init__(self, path: Path, made: bool) -> None:
        self.path, self._made = path, made
        self._board: Any = None

    @classmethod
    def create(cls, experiment: Experiment, out: Path | None) -> Self:
        """Never takes over a folder that holds anything."""
        path = (out or _new_name(experiment.name)).expanduser().absolute()
        try:
            folder = cls(path, made=not path.exists())
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise FileExistsError
            with (path / "run.json").open("x") as file:  # exclusive, should two runs race
                json.dump({"format": FORMAT, "marl": marl.__version__}, file)
        except FileExistsError:
            raise ConfigError(
                f"{path} is in use already, and a run is never overwritten. Choose another --out."
            ) from None
        except OSError as error:
            raise ConfigError(f"Cannot make the run folder {path}: {error.strerror}.") from None
        (path / "config.yaml").write_text(yaml_files.dump(experiment.to_json()), encoding="utf-8")
        for name in ("logs", "checkpoints"):
            (path / name).mkdir()
        for name in ("metrics.jsonl", "events.jsonl"):
            (path / name).touch()
        return folder

    @property
    def has_results(self) -> bool:
        return (self.path / "metrics.jsonl").stat().st_size > 0

    def discard(self) -> None:
        """Takes back a run that was refused, so that the same command can be given again."""
        self.close()
        for entry in self.path.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if self._made:
            self.path.rmdir()

    def log_metrics(self, row: Mapping[str, Any]) -> None:
        from tensorboardX import SummaryWriter  # slow to load

        self._append("metrics.jsonl", row)
        self._board = self._board or SummaryWriter(str(self.path))
        for name, value in _numbers(row):
            self._board.add_scalar(name, value, row["env_steps"])

    def log_event(self, kind: str, message: str) -> None:
        self._append("events.jsonl", {"time": time.time(), "kind": kind, "message": message})

    def log_error(self, error: BaseException) -> Path:
        path = self.path / "logs" / "error.log"
        path.write_text("".join(traceback.format_exception(error)), encoding="utf-8")
        return path

    def write_json(self, name: str, document: Mapping[str, Any]) -> None:
        (self.path / name).write_text(to_json(document, indent=1))

    def add_checkpoint(self, env_steps: int, save: Callable[[Path], object]) -> Path:
        """A checkpoint gets its name only once it is whole."""
        folder = self.path / "checkpoints"
        final, partial = folder / f"step_{env_steps:012d}", folder / "partial"
        if not final.exists():
            try:
                save(partial)
                partial.rename(final)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        for old in sorted(folder.glob("step_*"))[:-KEPT_CHECKPOINTS]:
            shutil.rmtree(old)
        return final

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None

    def _append(self, name: str, row: Mapping[str, Any]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(to_json(row) + "\n")


def to_json(document: Any, indent: int | None = None) -> str:
    """Strict JSON: a NaN becomes null."""

    def strict(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(strict, value))
        if hasattr(value, "tolist"):
            return strict(value.tolist())
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(document), indent=indent, default=repr)


def _new_name(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", f"{stem}-{count}" if count > 1 else stem) for count in range(1, 10**6))
    return next(path for path in paths if not path.exists())


def _numbers(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in row.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield f"{prefix}{key}", value
