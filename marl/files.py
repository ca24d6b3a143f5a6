"""The paths that users give, the folder for cached files, and writes that a crash cannot leave half done."""

import atexit
import errno
import json
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from marl.errors import ConfigError

Json = dict[str, Any]  # a JSON object read from disk, not validated
URL = re.compile(r"([a-z][a-z0-9+.-]+):/+(.*)")  # `Path` leaves one of its slashes


def local_path(path: str | os.PathLike[str]) -> Path:
    """A user's path or `file://` URL, with `~` expanded. Refuses other URLs, which would become folders."""
    if not (url := URL.fullmatch(os.fspath(path))) or os.path.exists(path):
        return Path(path).expanduser()
    if url[1] == "file":
        return Path("/", unquote(url[2]))
    raise ConfigError(
        f"{url[1]}://{url[2]} is a URL, and marl reads and writes only folders of this machine. Give a local "
        "path or a mounted bucket, and copy the files with your storage's own tool."
    )


def checkpoint_path(source: Any) -> Path:
    """The local folder of a path, or of Tune's Result or Checkpoint. One in cloud storage is downloaded."""
    source = getattr(source, "checkpoint", source)
    if hasattr(source, "filesystem") and source.filesystem.type_name != "local":
        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="marl-"), ignore_errors=True)
        return Path(source.to_directory(folder))
    return local_path(getattr(source, "path", source))


def cache_folder() -> Path:
    """Where marl keeps files that it can make again. The folder may not exist yet."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "marl")


def replace_file(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and atomically renames it to `path` if the block succeeds."""
    partial = path.with_name(f"{path.name}.part")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Syncs a file or a folder to disk. Without this, a power cut can keep a rename but lose the data."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems do not support fsync
            raise
    finally:
        os.close(handle)


def read_lines(file: Path) -> Iterator[Json]:
    """Yields the objects of a JSON Lines file, skipping lines that are truncated or still being written."""
    if file.is_file():
        with file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    if isinstance(found := json.loads(line), dict):
                        yield found


class LineFile:
    """An append-only file of complete lines. While the disk is full, lines are buffered and written later."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: deque[bytes] = deque(maxlen=100_000)

    def append(self, line: str) -> None:
        """Appends a line. Never raises."""
        self._waiting.append(f"{line}\n".encode())
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            while self._waiting:
                end = file.seek(0, os.SEEK_END)
                if file.write(self._waiting[0]) < len(self._waiting[0]):
                    file.truncate(end)
                    return
                self._waiting.popleft()
