"""The run folder: what a run leaves behind. docs/runs.md describes it."""

import errno
import json
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import marl
from marl.errors import ConfigError
from marl.experiments import yaml_files
from marl.experiments.experiment import Experiment
from marl.experiments.metrics_log import MetricsLog, to_json
from marl.faults.files import LineFile, flush, replace_file
from marl.rllib.checkpoint import MANIFEST

FORMAT = 1
LOCK = "run.lock"


class RunFolder:
    """Open for writing, by this process alone until it ends."""

    def __init__(self, path: Path, made: bool) -> None:
        self.path, self._made = path, made
        self.metrics, self._events = MetricsLog(path), LineFile(path / "events.jsonl")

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
                folder._lock()
                json.dump({"format": FORMAT, "marl": marl.__version__, "working_folder": os.getcwd()}, file)
            folder.write_config(experiment)
            folder._furnish()
        except FileExistsError:
            cure = ", or go on with `marl resume`" if (path / "run.json").exists() else ""
            raise ConfigError(
                f"{path} is in use already, and a run is never overwritten. Choose another --out{cure}."
            ) from None
        except OSError as error:
            raise ConfigError(f"Cannot make the run folder {path}: {error.strerror}.") from None
        return folder

    @classmethod
    def open(cls, path: Path) -> Self:
        folder = cls(path.expanduser().absolute(), made=False)
        read_run(folder.path)
        try:
            folder._lock()
            folder._furnish()
        except OSError as error:
            raise ConfigError(f"Cannot write to {folder.path}: {error.strerror}.") from None
        return folder

    @property
    def has_results(self) -> bool:
        return any(file.stat().st_size for file in self.path.glob("**/metrics.jsonl"))

    @property
    def checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoints/step_*"))

    def pretraining(self, stage: Experiment) -> "RunFolder":
        path = self.path / "pretrain"
        return self.open(path) if (path / "run.json").exists() else self.create(stage, path)

    def read_config(self) -> dict[str, Any]:
        file = self.path / "config.yaml"
        try:
            values = yaml_files.parse(file.read_bytes(), str(file))
        except OSError as error:
            raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{file} is damaged: it holds no settings.")
        return values

    def write_config(self, experiment: Experiment) -> None:
        replace_file(self.path / "config.yaml", yaml_files.dump(experiment.to_json()))

    def discard(self) -> None:
        """Takes back a run that was refused, so that the same command can be given again."""
        self.metrics.close()
        for entry in self.path.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if self._made:
            self.path.rmdir()

    def log_event(self, kind: str, message: str) -> None:
        self._events.append(to_json({"time": time.time(), "kind": kind, "message": message}))

    def log_error(self, error: BaseException) -> Path:
        path = self.path / "logs" / "error.log"
        with suppress(OSError), path.open("a", encoding="utf-8") as log:
            log.writelines([f"{time.ctime()}\n", *traceback.format_exception(error)])
        return path

    def write_json(self, name: str, document: Mapping[str, Any]) -> None:
        replace_file(self.path / name, to_json(document, indent=1))

    def add_checkpoint(self, env_steps: int, save: Callable[[Path], object], keep: int) -> None:
        """A checkpoint gets its name only once it is whole, and only then does an older one go."""
        folder = self.path / "checkpoints"
        final, partial = folder / f"step_{env_steps:012d}", folder / "partial"
        if not final.exists():
            try:
                shutil.rmtree(partial, ignore_errors=True)
                save(partial)
                partial.rename(final)
                flush(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        best = max(reversed(self.checkpoints), key=_score)
        with suppress(OSError):  # not every file system has links
            (self.path / "best").unlink(missing_ok=True)
            (self.path / "best").symlink_to(best.relative_to(self.path))
        for old in set(self.checkpoints[:-keep]) - {best}:
            shutil.rmtree(old.rename(partial))

    def set_aside(self, damaged: Iterable[Path]) -> None:
        for folder in damaged:
            folder.rename(folder.with_name(f"damaged_{int(time.time())}_{folder.name}"))

    def _furnish(self) -> None:
        for name in ("logs", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)
        for name in ("metrics.jsonl", "events.jsonl"):
            with (self.path / name).open("a+b") as file:
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":  # torn by a crash
                    file.write(b"\n")

    def _lock(self) -> None:
        """A POSIX lock: it ends with this process however that ends, and no child inherits it."""
        handle = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.lockf(handle, os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = os.read(handle, 200).decode(errors="replace")
                raise ConfigError(f"{self.path} is being written by another process ({holder}).") from None
            # Some cluster file systems have no locks, and must still be usable.
        os.ftruncate(handle, 0)
        os.pwrite(handle, f"pid {os.getpid()} on {os.uname().nodename}".encode(), 0)


def read_run(path: Path) -> dict[str, Any]:
    try:
        run = json.loads((path / "run.json").read_bytes())
        newer = run["format"] > FORMAT
    except OSError:
        problem = "has no run.json" if path.exists() else "does not exist"
        raise ConfigError(f"{path} {problem}. Give a folder that `marl train` made.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{path / 'run.json'} is damaged: {error!r}.") from None
    if newer:
        raise ConfigError(f"{path} has format {run['format']}, from a newer marl. Upgrade marl.")
    return run


def is_running(path: Path) -> bool:
    try:
        with (path / LOCK).open("r+b") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno != errno.ENOENT
    return False


def enter_working_folder(path: Path) -> None:
    """So that relative paths keep the meaning that they had at launch, if that folder is still there."""
    with suppress(OSError, KeyError):
        os.chdir(read_run(path)["working_folder"])


def _score(checkpoint: Path) -> float:
    try:
        return float(json.loads((checkpoint / MANIFEST).read_bytes())["run"]["score"])
    except (OSError, ValueError, KeyError, TypeError):
        return -float("inf")


def _new_name(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", f"{stem}-{count}" if count > 1 else stem) for count in range(1, 10**6))
    return next(path for path in paths if not path.exists())
