"""The run folder: what a run leaves behind. docs/formats.md describes it."""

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
from marl.files import LineFile, flush, replace_file
from marl.runs.checkpoint import MANIFEST
from marl.runs.former_settings import with_former_values
from marl.runs.metrics_log import MetricsLog, to_json
from marl.schema import documents

FORMAT = 1
MARKER, LOCK = "run.json", "run.lock"


class RunFolder:
    """Open for writing, by this process alone until it is closed."""

    def __init__(self, path: Path, made: bool) -> None:
        self.path, self._made = path, made
        self._lock: int | None = None
        self.metrics, self._events = MetricsLog(path), LineFile(path / "events.jsonl")

    @classmethod
    def create(cls, experiment: Mapping[str, Any], out: Path) -> Self:
        """Never takes over a folder that holds anything."""
        path = out.expanduser().absolute()
        try:
            folder = cls(path, made=not path.exists())
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise FileExistsError
            with (path / MARKER).open("x") as file:  # exclusive, should two runs race
                folder._lock = lock(path)
                json.dump(marker(FORMAT), file)
            folder.write_config(experiment)
            folder._furnish()
        except FileExistsError:
            cure = ", or go on with `marl resume`" if (path / MARKER).exists() else ""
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
            folder._lock = lock(folder.path)
            folder._furnish()
        except OSError as error:
            raise ConfigError(f"Cannot write to {folder.path}: {error.strerror}.") from None
        return folder

    @classmethod
    def adopt(cls, path: Path, experiment: Mapping[str, Any], working_folder: str) -> Self:
        """A folder that Tune has made, and may have given to an earlier life of the same trial."""
        replace_file(path / MARKER, json.dumps(marker(FORMAT) | {"working_folder": working_folder}))
        (folder := cls.open(path)).write_config(experiment)
        return folder

    def close(self) -> None:
        self.metrics.close()
        handle, self._lock = self._lock, None
        if handle is not None:
            os.close(handle)

    @property
    def has_results(self) -> bool:
        return any(file.stat().st_size for file in self.path.glob("**/metrics.jsonl"))

    @property
    def checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoints/step_*"))

    def pretraining(self, stage: Mapping[str, Any]) -> "RunFolder":
        path = self.path / "pretrain"
        return self.open(path) if (path / MARKER).exists() else self.create(stage, path)

    def write_config(self, experiment: Mapping[str, Any]) -> None:
        replace_file(self.path / "config.yaml", documents.dump(experiment))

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

    def set_aside(self, checkpoints: Iterable[Path], reason: str = "damaged") -> None:
        for folder in checkpoints:
            folder.rename(folder.with_name(f"{reason}_{int(time.time())}_{folder.name}"))

    def _furnish(self) -> None:
        for name in ("logs", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)
        for name in ("metrics.jsonl", "events.jsonl"):
            with (self.path / name).open("a+b") as file:
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":  # torn by a crash
                    file.write(b"\n")


def lock(path: Path) -> int:
    """A POSIX lock: it ends with this process however that ends, and no child inherits it."""
    handle = os.open(path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        os.lockf(handle, os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = os.read(handle, 200).decode(errors="replace")
            raise ConfigError(f"{path} is being written by another process ({holder}).") from None
        # Some cluster file systems have no locks, and must still be usable.
    os.ftruncate(handle, 0)
    os.pwrite(handle, f"pid {os.getpid()} on {os.uname().nodename}".encode(), 0)
    return handle


def marker(version: int) -> dict[str, Any]:
    """What the file that marks a run's or a sweep's folder begins with."""
    return {"format": version, "marl": marl.__version__, "working_folder": os.getcwd()}


def read_marker(path: Path, name: str, version: int) -> dict[str, Any]:
    try:
        found = json.loads((path / name).read_bytes())
        newer = found["format"] > version
    except OSError:
        problem = f"has no {name}" if path.exists() else "does not exist"
        raise ConfigError(
            f"{path} {problem}. Give a folder that `marl train` or `marl sweep` made."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{path / name} is damaged: {error!r}.") from None
    if newer:
        raise ConfigError(f"{path} has format {found['format']}, from a newer marl. Upgrade marl.")
    return found


def read_run(path: Path) -> dict[str, Any]:
    return read_marker(path, MARKER, FORMAT)


def read_config(path: Path) -> documents.Document:
    """A run's resolved experiment, in today's settings."""
    values, places = documents.read(path / "config.yaml")
    return documents.Document(with_former_values(values), places)


def is_running(path: Path) -> bool:
    try:
        with (path / LOCK).open("r+b") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno != errno.ENOENT
    return False


def enter_working_folder(marked: Mapping[str, Any]) -> None:
    """So that relative paths keep the meaning that they had at launch, if that folder is still there."""
    with suppress(OSError, KeyError):
        os.chdir(marked["working_folder"])


def _score(checkpoint: Path) -> float:
    try:
        return float(json.loads((checkpoint / MANIFEST).read_bytes())["run"]["score"])
    except (OSError, ValueError, KeyError, TypeError):
        return -float("inf")


def new_name(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", f"{stem}-{count}" if count > 1 else stem) for count in range(1, 10**6))
    return next(path for path in paths if not path.exists())
