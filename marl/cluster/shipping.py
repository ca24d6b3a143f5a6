"""Uploads the user's code, and the files that their settings name, to nodes that do not have them."""

import json
import math
import os
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypedDict

from marl.cluster.project_files import named_files, open_files
from marl.errors import ConfigError

MANIFEST = "marl-shipped.json"
MOST_FILES, MOST_BYTES, LARGEST_FILE = 5000, 200 * 2**20, 50 * 2**20
CODE = (".py", ".so")
INSTALLED = {"site-packages", "dist-packages"}  # nodes have their own
MOST_SHOWN = 10
ONLY_CODE = (
    "Cluster nodes receive only named files, and code that git does not ignore. If a file is "
    "missing, add it to ship_files."
)


class Manifest(TypedDict):
    """Describes an uploaded copy of the project, and is stored inside it."""

    id: str  # so that no two jobs share a copy, and each may delete its own
    folders: list[str]
    checksums: dict[str, int | None]  # by the file's path on the machine that sent it
    files: list[str]
    summary: str


@dataclass(frozen=True)
class Shipment:
    """The files to upload, by their names in the copy, and those left out because of the size limits."""

    files: Mapping[Path, Path]
    too_large: Sequence[Path]

    def summary(self) -> str:
        """A summary for the user of which files are uploaded and which are not."""
        names = sorted(self.files, key=lambda name: (name.suffix in CODE, name))
        size = sum(file.stat().st_size for file in self.files.values())
        count = f"{len(names):,} file{'' if len(names) == 1 else 's'}"
        text = f"{count} ({math.ceil(size / 1024):,} KB): {_some(names) or 'none'}."
        if self.too_large:
            text += f" Too large or too many: {_some(self.too_large)}."
        return f"{text} Other files stay here, unless ship_files names them."


@dataclass(frozen=True)
class Folders:
    """The user's working directory and import folders, and the files that their settings name."""

    working: str
    imports: Sequence[str]
    named: Sequence[str] = ()  # `ship_files`
    mentioned: Sequence[str] = ()  # the strings in `env_config`, some of which may be paths

    @property
    def all(self) -> list[str]:
        """The import folders and the working directory, without duplicates."""
        return list(dict.fromkeys([*self.imports, self.working]))

    def naming(self, ship_files: object, *env_configs: object) -> Self:
        """A copy that also has the files named in these settings, which need not be validated yet."""
        named, mentioned = [*self.named, *_texts(ship_files)], [*self.mentioned, *_texts(env_configs)]
        return replace(self, named=named, mentioned=mentioned)

    def enter(self, move: bool = True) -> None:
        """Adds the folders to `sys.path` and, with `move`, changes to the working directory.

        A node uses its own folders if their files match the uploaded copy. Otherwise the copy takes priority.
        """
        own, working = [folder for folder in self.all if folder not in sys.path], Path(self.working)
        if not (found := find_copy()):
            sys.path[:0] = own
        elif differing := _differing(found[1]):
            sys.path[:] = [str(found[0]), *sys.path, *own]
            if not working.is_dir() or any(file.suffix not in CODE for file in differing):
                working = found[0]  # so that relative paths lead to the files that were sent
        else:
            sys.path[:0] = self.all
        if move and working.is_dir():
            os.chdir(working)

    def shipment(self) -> Shipment:
        """Selects the files to upload. Raises ConfigError if `ship_files` match nothing or are too large."""
        tops = [Path(each).resolve() for each in self.all if os.path.basename(each) not in INSTALLED]
        files: dict[Path, Path] = {}
        for pattern in self.named:
            files |= named_files(pattern, list(dict.fromkeys([Path(self.working).resolve(), *tops])))
        room = MOST_BYTES - sum(file.stat().st_size for file in files.values())
        if room < 0:
            raise ConfigError(
                f"ship_files names {(MOST_BYTES - room) / 2**20:,.0f} MB, and at most {MOST_BYTES >> 20} can "
                "be sent. Keep larger files at the same path on every node."
            )
        others = {name: file for name, file in open_files(tops).items() if name not in files}
        mentioned = {Path(os.path.normpath(text)) for text in self.mentioned}
        wanted = [name for name, file in others.items() if file.suffix in CODE or name in mentioned]
        wanted.sort(key=lambda name: (name.suffix != ".py", others[name].stat().st_size))
        too_large = []
        for number, name in enumerate(wanted):
            file = others[name]
            if number >= MOST_FILES or (size := file.stat().st_size) > min(room, LARGEST_FILE):
                too_large.append(name)
            elif os.access(file, os.R_OK):
                files[name], room = file, room - size
        return Shipment(files, too_large)

    @contextmanager
    def packed(self) -> Iterator[str]:
        """Yields a temporary folder with the shipment and its manifest, for Ray to upload."""
        shipment = self.shipment()
        with tempfile.TemporaryDirectory(prefix="marl-code-") as staging:
            for name, file in shipment.files.items():
                try:
                    Path(staging, name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, Path(staging, name))
                except OSError as error:
                    raise ConfigError(f"Cannot copy {file} for the cluster: {error.strerror}.") from None
            manifest = Manifest(
                id=uuid.uuid4().hex,
                folders=self.all,
                checksums={str(file): _checksum(file) for file in shipment.files.values()},
                files=sorted(map(str, shipment.files)),
                summary=shipment.summary(),
            )
            Path(staging, MANIFEST).write_text(json.dumps(manifest))
            yield staging


def read_manifest(copy: str | Path) -> Manifest:
    """The manifest of a folder that `packed` made."""
    return json.loads(Path(copy, MANIFEST).read_bytes())


def find_copy() -> tuple[Path, Manifest] | None:
    """This node's uploaded copy and its manifest, found on `sys.path`. None if nothing was uploaded."""
    for folder in sys.path:
        with suppress(OSError):
            return Path(folder).absolute(), read_manifest(folder)
    return None


def link_own_files() -> None:
    """A worker start-up hook that symlinks the node's own project files into the copy, where it lacks them.

    Code that opens files relative to `__file__` then finds data that was not uploaded.
    """
    if not (found := find_copy()):
        return
    copy, manifest = found
    for inner in {parent for name in [MANIFEST, *manifest["files"]] for parent in Path(name).parents}:
        for folder in manifest["folders"]:
            with suppress(OSError):
                for entry in Path(folder, inner).iterdir():
                    if entry.name != "__pycache__" and inner / entry.name != Path("marl"):
                        with suppress(FileExistsError):
                            (copy / inner / entry.name).symlink_to(entry)


def delete_copy(id: str) -> None:
    """Deletes this node's copy, which Ray would keep until its cache is full. Links are not followed."""
    if (found := find_copy()) and found[1]["id"] == id:
        shutil.rmtree(found[0], ignore_errors=True)


def explain_missing_files(error: BaseException) -> None:
    """Adds a hint about `ship_files` to the error, if this node has no matching copy of the project."""
    found = find_copy()
    lacks = found and (_differing(found[1]) or not any(map(os.path.isdir, found[1]["folders"])))
    if lacks and ONLY_CODE not in "".join([str(error), *getattr(error, "__notes__", [])]):
        error.add_note(ONLY_CODE)


def _differing(manifest: Manifest) -> list[Path]:
    return [Path(file) for file, sent in manifest["checksums"].items() if _checksum(Path(file)) != sent]


def _texts(value: object) -> list[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [os.fspath(value)] if isinstance(value, str | os.PathLike) else []


def _some(names: Sequence[Path]) -> str:
    more = f" and {len(names) - MOST_SHOWN:,} more" if len(names) > MOST_SHOWN else ""
    return ", ".join(map(str, names[:MOST_SHOWN])) + more


def _checksum(file: Path) -> int | None:
    try:
        return zlib.crc32(file.read_bytes())
    except OSError:
        return None
