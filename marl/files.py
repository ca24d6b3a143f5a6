"""Files that neither a full disk nor a crash can tear."""

import errno
import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Json = dict[str, Any]  # a stored JSON object, whose content nothing has checked


def replace_file(path: Path, text: str) -> None:
    """Writes `text` to `path`, whole or not at all."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole."""
    partial = path.with_name(f"{path.name}.part")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Syncs a file or a folder to the disk. After a power cut a rename may otherwise outlive the data."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot
            raise
    finally:
        os.close(handle)


def read_lines(file: Path) -> Iterator[Json]:
    """The objects of a JSON Lines file, less any that a crash tore or that is still being written."""
    if file.is_file():
        with file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    if isinstance(found := json.loads(line), dict):
                        yield found


class LineFile:
    """A file of whole lines. On a full disk they wait in memory, and go out with a later one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: deque[bytes] = deque(maxlen=100_000)

    def append(self, line: str) -> None:
        """Adds a line, and never raises."""
        self._waiting.append(f"{line}\n".encode())
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            while self._waiting:
                end = file.seek(0, os.SEEK_END)
                if file.write(self._waiting[0]) < len(self._waiting[0]):
                    file.truncate(end)
                    return
                self._waiting.popleft()
