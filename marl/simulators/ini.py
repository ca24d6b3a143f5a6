"""Sets the port in `unrealcv.ini`, for builds with no port flag. All instances of a build share that file."""

import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from marl.errors import SimulatorError
from marl.files import replacing
from marl.processes import watchdog
from marl.processes.locks import locked

SECTION = "[UnrealCV.Core]"
DEFAULT_SIZE = {"width": "640", "height": "480"}  # the plugin's defaults


@contextmanager
def port_in(ini: Path, port: int) -> Iterator[None]:
    """Sets `port` in the ini file for a block, then restores the original file, or deletes it if it is new.

    The file is locked against other launches, so stay in the block until the program listens or has exited.
    """
    ini = Path(os.path.realpath(ini))
    if not ini.parent.is_dir() or ini.is_dir():
        raise SimulatorError(
            f"`ini` should name the unrealcv.ini beside the binary, but {ini} cannot be a file."
        )
    # Rename the original instead of copying it, to preserve its owner, mode, times and hard links.
    original = ini.with_name(f"{ini.name}.marl-original")
    with _locked_file(ini.with_name(f"{ini.name}.lock")) as lock_file:  # holds a copy of the patch
        if abandoned := lock_file.read():
            _recover(ini, original, abandoned)
        found = ini.exists()
        patched = _with_port(_read(ini) if found else "", port).encode()
        lock_file.truncate(0)
        lock_file.write(patched)
        try:
            with replacing(ini) as partial:
                partial.write_bytes(patched)
                if found:
                    shutil.copymode(ini, partial)
                    ini.replace(original)
            yield
        finally:
            if not found:
                ini.unlink(missing_ok=True)
            elif original.exists():
                original.replace(ini)


def _recover(ini: Path, original: Path, patched: bytes) -> None:
    """Undoes the patch of a process that was killed, unless someone has edited the file since."""
    if ini.exists() and ini.read_bytes() != patched:
        original.unlink(missing_ok=True)
    elif original.exists():
        original.replace(ini)
    else:
        ini.unlink(missing_ok=True)


@contextmanager
def _locked_file(path: Path) -> Iterator[BinaryIO]:
    """Locks `path` for a block, then deletes it. A file lock also works across nodes that share a folder."""
    while True:
        with path.open("a+b", buffering=0) as file, ExitStack() as held:
            if _holds(file, path, held):
                try:
                    file.seek(0)
                    yield file
                finally:
                    path.unlink(missing_ok=True)
                return
        watchdog.progress()  # the lock's holder has its own deadline
        time.sleep(0.05)


def _holds(file: BinaryIO, path: Path, held: ExitStack) -> bool:
    with suppress(BlockingIOError, FileNotFoundError):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            # A file system without locks: this still keeps one node's launches apart.
            name = hashlib.sha256(bytes(path)).hexdigest()[:16]
            held.enter_context(locked(f"{tempfile.gettempdir()}/marl-{os.getuid()}-{name}.lock"))
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # False if the last holder deleted it
    return False


def _read(ini: Path) -> str:
    content = ini.read_bytes()
    wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # Unreal sometimes saves UTF-16
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _with_port(text: str, port: int) -> str:
    """Sets `port` in the ini text. The official launcher needs Port, Width and Height on lines 2 to 4."""
    size, section = dict(DEFAULT_SIZE), ""
    own: list[str] = []
    others: list[str] = []
    for line in text.splitlines():
        key, _, value = (part.strip() for part in line.lower().partition("="))
        if key.startswith("["):
            section = key
        if section != SECTION.lower():
            if section:  # Unreal ignores what comes before the first section
                others.append(line)
        elif key in size:
            size[key] = value
        elif key not in ("port", section):
            own.append(line)
    first = [SECTION, f"Port={port}", f"Width={size['width']}", f"Height={size['height']}"]
    return "\n".join([*first, *own, *others, ""])
