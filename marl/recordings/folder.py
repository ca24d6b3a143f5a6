"""A recording's folder: adding episodes to it, and reading them back one at a time."""

import itertools
import json
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from marl.errors import ConfigError
from marl.files import Json, local_path
from marl.recordings.format import HEADER, MODELS_KEY, SUFFIX, Codec, Columns, Header, team_difference

logger = logging.getLogger("marl")


class Appender:
    """Adds episodes to a recording, in new files. Nothing is written before the first episode."""

    def __init__(self, folder: str | Path, header: Header) -> None:
        self.folder, self._header = local_path(folder).absolute(), header
        self.on_new_file: Callable[[Path], None] = lambda file: None
        self._codec = Codec(header.team)
        self._files: dict[int, tuple[Path, list[Json]]] = {}  # by runner, with the models that it names
        self._check()

    def append(self, messages: Sequence[bytes], runner: int = 0, models: Sequence[Json] = ()) -> None:
        """Writes one runner's episodes. After an OSError, later ones go to a new file."""
        if not messages:
            return
        file, named = self._files.pop(runner, (None, None))
        if file is None or named != list(models):
            file = self._new_file(runner, models)
        with file.open("ab") as stream:
            stream.writelines(messages)
        self._files[runner] = file, list(models)

    def _check(self) -> None:
        folder, team = self.folder, self._header.team
        if (folder / HEADER).exists():
            known = Header.read(folder).team
            other_targets = "Its auxiliary targets differ." * (known.targets != team.targets)
            if difference := team_difference(known, team) or other_targets:
                raise ConfigError(f"{folder} records another team, so choose a new folder. {difference}")
        elif folder.exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
            raise ConfigError(f"{folder} is neither empty nor a recording. Choose a new folder.")
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ConfigError(f"Cannot record into {folder}, since {nearest} is not a writable folder.")

    def _new_file(self, runner: int, models: Sequence[Json]) -> Path:
        self._check()  # another run may have begun here since
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / HEADER).exists():
            partial = self.folder / f".{uuid.uuid4().hex}"  # its own, since a sweep's trials may race
            partial.write_text(self._header.to_text())
            partial.replace(self.folder / HEADER)
        for number in itertools.count():
            try:
                with (file := self.folder / f"runner{runner:03d}-{number:05d}{SUFFIX}").open("xb") as stream:
                    stream.write(self._codec.opening(models))
                break
            except FileExistsError:
                continue
        self.on_new_file(file)
        return file


class Recording:
    """A recording that is open for reading: all its files, or only `files`."""

    def __init__(self, folder: str | Path, files: Sequence[Path] | None = None) -> None:
        self.folder = local_path(folder).absolute()
        self.header = Header.read(self.folder)
        self._codec = Codec(self.header.team)
        found = sorted(self.folder.glob(f"*{SUFFIX}") if files is None else files)
        # By file: the vision models whose output its observations hold.
        self.models = {file: models for file in found if (models := self._models_of(file)) is not None}

    def episodes(self) -> Iterator[Columns]:
        """Every whole episode, in order. Only one is in memory at a time."""
        import pyarrow as pa

        for file in self.models:
            with pa.OSFile(str(file)) as source:
                stream = pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(use_threads=False))
                for count in itertools.count():
                    start = source.tell()
                    try:
                        episode = self._codec.decode(stream.read_next_batch())
                    except StopIteration:
                        break
                    except (OSError, ValueError, MemoryError, pa.ArrowException) as error:
                        if source.tell() < source.size():
                            raise _damaged(file, f"in episode {count}: {error}") from None
                        cut = f"its last {source.size() - start:,} bytes are no whole episode"
                        logger.warning(f"{file} was cut short: {cut}. The {count:,} before them are used.")
                        break
                    yield episode

    def _models_of(self, file: Path) -> list[Json] | None:
        """None for a file that was cut before its first episode."""
        import pyarrow as pa

        try:
            with pa.OSFile(str(file)) as source:
                schema = pa.ipc.open_stream(source).schema
            models = json.loads((schema.metadata or {}).get(MODELS_KEY, "[]"))
        except (OSError, ValueError, pa.ArrowException) as error:
            opening = self._codec.opening([])
            if file.is_file() and file.stat().st_size < len(opening):
                return None
            raise _damaged(file, f"at its start: {error}") from None
        if not schema.equals(self._codec.schema):
            raise ConfigError(f"The columns of {file} are not those of the team in {HEADER}. Move it away.")
        return models


def _damaged(file: Path, problem: str) -> ConfigError:
    return ConfigError(f"{file} is missing or damaged, {problem}. Put a whole copy back, or move it away.")
