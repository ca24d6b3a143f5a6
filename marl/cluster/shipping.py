"""Getting the user's code to every process, also on nodes that do not have it."""

import json
import logging
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

logger = logging.getLogger("marl")
MANIFEST = "marl-shipped.json"
MOST_FILES, MOST_BYTES, LARGEST_FILE = 5000, 200 * 2**20, 50 * 2**20
NOT_CODE = ("pyvenv.cfg", "conda-meta", "run.json")  # what marks an environment or a run folder


@dataclass(frozen=True)
class Folders:
    """The user's working folder, and those that their modules are imported from."""

    working: str
    imports: Sequence[str]

    @property
    def all(self) -> list[str]:
        """Each of them once."""
        return list(dict.fromkeys([*self.imports, self.working]))

    def enter(self, move: bool = True) -> None:
        """Puts them on the import path, and with `move` goes to the working one.

        A node's own folders serve if they hold the same code: large files and binaries are only there.
        """
        shipped = Path.cwd() / MANIFEST  # Ray starts a worker in the copy
        own = [folder for folder in self.all if folder not in sys.path]
        if shipped.is_file() and any(
            _checksum(Path(f)) != c for f, c in json.loads(shipped.read_text()).items()
        ):
            sys.path[:] = [str(shipped.parent), *sys.path, *own]
        else:
            sys.path[:0] = self.all if shipped.is_file() else own
        if move and os.path.isdir(self.working):
            os.chdir(self.working)

    @contextmanager
    def packed(self) -> Iterator[str]:
        """One folder with the small files of them all, for Ray to upload."""
        found: dict[Path, Path] = {}
        for folder in self.all:
            for file in _files(Path(folder)):
                found.setdefault(file.relative_to(folder), file)
        checksums: dict[str, int | None] = {}
        room, left_out = MOST_BYTES, []
        by_need = sorted(found.items(), key=lambda item: (item[0].suffix != ".py", item[1].stat().st_size))
        with tempfile.TemporaryDirectory(prefix="marl-code-") as staging:
            for number, (name, file) in enumerate(by_need):
                if number >= MOST_FILES or (size := file.stat().st_size) > min(room, LARGEST_FILE):
                    left_out.append(name)
                    continue
                with suppress(OSError):
                    Path(staging, name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, Path(staging, name))
                    room -= size
                    if name.suffix == ".py":
                        checksums[str(file)] = _checksum(file)
            if left_out:
                logger.warning(
                    "%d files, such as %s, are too large or too many to send to the cluster. Nodes that need "
                    "them must have them at the same path.",
                    len(left_out),
                    left_out[-1],
                )
            Path(staging, MANIFEST).write_text(json.dumps(checksums))
            yield staging


def _files(top: Path) -> Iterator[Path]:
    """Breadth first and bounded, since the folder may be a whole home."""
    folders, seen = [top], 0
    while folders and seen < 10 * MOST_FILES:
        with suppress(OSError):
            entries = sorted(folders.pop(0).iterdir())
            seen += len(entries)
            for entry in entries:
                # Nodes have their own marl, and a checkout's copy would shadow it.
                if entry.name.startswith(".") or entry.name == "__pycache__" or entry == top / "marl":
                    continue
                if entry.is_file():
                    yield entry
                elif entry.is_dir() and not any((entry / name).exists() for name in NOT_CODE):
                    folders.append(entry)


def _checksum(file: Path) -> int | None:
    try:
        return zlib.crc32(file.read_bytes())
    except OSError:
        return None
