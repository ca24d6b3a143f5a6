"""The run folder: what a run leaves behind. docs/formats.md describes it."""

import errno
import itertools
import json
import os
import re
import shutil
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self, TypedDict

from marl.config import files
from marl.config.layers import algorithm_of
from marl.config.migrations import upgrade_settings
from marl.errors import ConfigError
from marl.files import LineFile, flush, local_path, replace_file
from marl.runs.metrics_log import MetricsLog, to_json
from marl.runs.ranking import Basis, leaders
from marl.schema.secret_store import hidden
from marl.schema.secrets import scrubbed
from marl.schema.section import Values
from marl.version import __version__

FORMAT = 1
MARKER, LOCK = "run.json", "run.lock"
SAVED = "logs/.has-saved"  # shows that the run had checkpoints, even if they were deleted
SPARE_BYTES = 2**18  # for a manifest, headers, and the next lines of metrics
JOBS_COPY = re.compile(r".*/working_dir_files/_ray_pkg_\w+")  # of the --working-dir of `ray job submit`


class Marker(TypedDict):
    """`run.json`, and the beginning of `sweep.json`."""

    format: int
    marl: str
    working_folder: str


class RunFolder:
    """A run folder that is open for writing, by this process alone until it is closed."""

    def __init__(self, path: Path, made: bool) -> None:
        self.path, self._made = path, made
        self._lock: int | None = None
        self.metrics, self._events = MetricsLog(path), LineFile(path / "events.jsonl")

    @classmethod
    def create(cls, experiment: Values, out: Path) -> Self:
        """A new run folder. Refuses one that holds anything."""
        path = local_path(out).absolute()
        try:
            folder = cls(path, made=not path.exists())
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise FileExistsError
            with (path / MARKER).open("x") as file:  # exclusive, should two runs race
                folder._lock = lock(path)
                json.dump(marker(FORMAT), file)
            folder.write_config(experiment)
            folder._prepare_files()
        except FileExistsError:
            cure = ", or continue with `marl resume`" if (path / MARKER).exists() else ""
            raise ConfigError(
                f"{path} is in use already, and a run is never overwritten. Choose another --out{cure}."
            ) from None
        except OSError as error:
            raise ConfigError(f"Cannot make the run folder {path}: {error.strerror}.") from None
        return folder

    @classmethod
    def open(cls, path: Path) -> Self:
        """An existing run folder. Refuses one that another process is writing."""
        folder = cls(local_path(path).absolute(), made=False)
        read_marker(folder.path)
        try:
            folder._lock = lock(folder.path)
            folder._prepare_files()
        except OSError as error:
            raise ConfigError(f"Cannot write to {folder.path}: {error.strerror}.") from None
        return folder

    @classmethod
    def adopt(cls, path: Path, experiment: Values, working_folder: str) -> Self:
        """The run folder of a Tune trial, which Tune has made and may have used before a restart."""
        if (path / MARKER).exists():
            read_marker(path)
        replace_file(path / MARKER, json.dumps(marker(FORMAT) | {"working_folder": working_folder}))
        folder = cls.open(path)
        folder.write_config(experiment)
        return folder

    def close(self) -> None:
        """Closes the metrics and releases the lock."""
        self.metrics.close()
        handle, self._lock = self._lock, None
        if handle is not None:
            os.close(handle)

    @property
    def has_results(self) -> bool:
        """Whether any stage has logged an iteration."""
        return any(file.stat().st_size for file in self.path.glob("**/metrics.jsonl"))

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints' folders, the earliest first."""
        return sorted(self.path.glob("checkpoints/step_*"))

    @property
    def has_lost_checkpoints(self) -> bool:
        """Whether its checkpoints were deleted. Until the run is scored, it can restart from pre-training."""
        if (
            any(self.path.glob("pretrain/checkpoints/step_*"))
            and not (self.path / "evaluation.json").exists()
        ):
            return False
        had = any(os.path.lexists(self.path / name) for name in (SAVED, "best", "evaluation.json"))
        return had and not self.checkpoints

    def checkpoint_at(self, env_steps: int) -> Path:
        """The folder that the checkpoint of this step has, or would have."""
        return self.path / f"checkpoints/step_{env_steps:012d}"

    def best_score(self, basis: Basis) -> float:
        """The highest score on this basis that a checkpoint has, or minus infinity."""
        return next((each.score for each in leaders(self.checkpoints) if each.basis == basis), -float("inf"))

    def pretraining(self, stage: Values) -> "RunFolder":
        """The pre-training stage's own run folder, which is created if it is missing."""
        path = self.path / "pretrain"
        return self.open(path) if (path / MARKER).exists() else self.create(stage, path)

    def write_config(self, experiment: Values) -> None:
        """Replaces config.yaml. An earlier one that differs is kept in `logs/`."""
        file, text = self.path / "config.yaml", files.dump(hidden(experiment))
        with suppress(ConfigError):  # there is none yet
            # Not a copy of the file, in which an earlier release left secrets.
            if (earlier := files.dump(hidden(files.read(file).values))) != text:
                replace_file(self._unused("logs/config-{}.yaml"), earlier)
        replace_file(file, text)

    def discard(self) -> None:
        """Deletes the files of a run that was refused, so that the same command can be given again."""
        self.close()  # NFS keeps a deleted file while it is open, and its folder cannot be removed
        for entry in self.path.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if self._made:
            self.path.rmdir()

    def log_event(self, kind: str, message: str, **facts: object) -> None:
        """Adds a line to events.jsonl."""
        self._events.append(
            to_json({"time": time.time(), "kind": kind, "message": scrubbed(message), **facts})
        )

    def log_error(self, error: BaseException) -> Path:
        """Adds the traceback to the error log, and returns that log's path."""
        path = self.path / "logs" / "error.log"
        with suppress(OSError), path.open("a", encoding="utf-8") as log:
            log.writelines([f"{time.ctime()}\n", *map(scrubbed, traceback.format_exception(error))])
        return path

    def write_json(self, name: str, document: object) -> None:
        """Replaces one of the folder's JSON files."""
        replace_file(self.path / name, to_json(document, indent=1))

    def add_checkpoint(
        self, env_steps: int, save: Callable[[Path], object], keep: int, replaces: Path | None = None
    ) -> None:
        """Saves a checkpoint. It gets its name only once it is whole, and only then does an older one go.

        The checkpoint `replaces` goes whatever its score.
        """
        folder = self.path / "checkpoints"
        final, partial = self.checkpoint_at(env_steps), folder / "partial"
        if not final.exists():
            try:
                shutil.rmtree(partial, ignore_errors=True)
                save(partial)
                partial.rename(final)
                flush(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        if replaces and replaces != final and replaces.exists():
            shutil.rmtree(replaces.rename(partial))
        best, *earlier_bests = (each.checkpoint for each in leaders(self.checkpoints))
        with suppress(OSError):  # not every file system has links
            (self.path / SAVED).touch()
            (self.path / "best").unlink(missing_ok=True)
            (self.path / "best").symlink_to(best.relative_to(self.path))
        for old in set(self.checkpoints[:-keep]) - {best, *earlier_bests}:
            shutil.rmtree(old.rename(partial))

    def make_room(self, size: int) -> bool:
        """Whether `size` bytes fit. Deletes old checkpoints if that helps, but not the latest or a best."""
        shutil.rmtree(partial := self.path / "checkpoints/partial", ignore_errors=True)  # left by a crash
        bests = [each.checkpoint for each in leaders(self.checkpoints)]
        short, going = size + SPARE_BYTES - shutil.disk_usage(self.path).free, []
        for old in self.checkpoints[:-1]:
            if short > 0 and old not in bests:
                short -= sum(file.stat().st_size for file in old.iterdir())
                going.append(old)
        for old in going if short <= 0 else []:
            shutil.rmtree(old.rename(partial))
        return short <= 0

    def keep_evaluation(self) -> None:
        """Moves any evaluation.json to `logs/`, since further training makes it stale."""
        with suppress(FileNotFoundError):
            (self.path / "evaluation.json").rename(self._unused("logs/evaluation-{}.json"))

    def set_aside(self, checkpoints: Iterable[Path], reason: str = "damaged") -> None:
        """Renames checkpoints, so that they are kept but never loaded."""
        for folder in checkpoints:
            seconds = itertools.count(int(time.time()))
            names = (folder.with_name(f"{reason}_{each}_{folder.name}") for each in seconds)
            folder.rename(next(name for name in names if not name.exists()))

    def _unused(self, pattern: str) -> Path:
        paths = (self.path / pattern.format(number) for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def _prepare_files(self) -> None:
        for name in ("logs", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)
        for name in ("metrics.jsonl", "events.jsonl"):
            with (self.path / name).open("a+b") as file:
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":  # torn by a crash
                    file.write(b"\n")


def lock(path: Path) -> int:
    """Takes a POSIX lock on the folder, and returns its handle. It lasts no longer than this process."""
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


def marker(version: int) -> Marker:
    """The marker of a folder that this process makes."""
    return {"format": version, "marl": __version__, "working_folder": os.getcwd()}


def read_marker(path: Path, name: str = MARKER, version: int = FORMAT) -> Marker:
    """A folder's marker. Refuses one that is missing, damaged or newer than `version`."""
    try:
        found = json.loads((path / name).read_bytes())
        newer = found["format"] > version
    except OSError:
        problem = f"has no {name}" if path.exists() else "does not exist"
        cure = "Give a folder that `marl train` or `marl sweep` made."
        raise ConfigError(f"{path} {problem}. {cure}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{path / name} is damaged: {error!r}.") from None
    if newer:
        raise ConfigError(f"{path} has format {found['format']}, from a newer marl. Upgrade marl.")
    return found


def read_config(path: Path) -> files.Document:
    """A run's resolved experiment, in today's settings."""
    values, places = files.read(path / "config.yaml")
    values = upgrade_settings(values, algorithm_of(values), path)
    if isinstance(folders := values.get("import_folders"), list):
        values["import_folders"] = [_in_this_job(str(each)) for each in folders]
    return files.Document(values, places)


def is_running(path: Path) -> bool:
    """Whether another process holds the folder's lock."""
    try:
        with (path / LOCK).open("r+b") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno != errno.ENOENT
    return False


def enter_working_folder(marked: Marker) -> None:
    """Moves to the folder of the launch, if it is still there, so that relative paths keep their meaning."""
    with suppress(OSError, KeyError):
        os.chdir(_in_this_job(marked["working_folder"]))


def _in_this_job(path: str) -> str:
    """A path in an earlier Ray job's copy of the project, moved to this job's. Ray keeps stale copies."""
    with suppress(OSError):  # the working folder may be gone
        if (earlier := JOBS_COPY.match(path)) and (own := JOBS_COPY.match(os.getcwd())):
            return own[0] + path[earlier.end() :]
    return path


def new_name(name: str) -> Path:
    """An unused path in runs/, from `name` and the time."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", f"{stem}-{count}" if count > 1 else stem) for count in range(1, 10**6))
    return next(path for path in paths if not path.exists())
