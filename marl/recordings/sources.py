"""What `input` names: recordings, and run folders, which stand for their own recording or their replay."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from marl.envs.specs.preprocessing import raw_team
from marl.errors import ConfigError
from marl.files import Json, local_path, read_lines
from marl.recordings.folder import Recording
from marl.recordings.format import HEADER, Header
from marl.runs.checkpoint import MANIFEST, Checkpoint
from marl.runs.folder import MARKER

LIST = "recorded.jsonl"  # in a run folder: the files that its `output` has written
Source = Recording | Checkpoint


def open_sources(paths: Sequence[str]) -> list[Source]:
    """The sources at these paths. Refuses a path that holds no steps."""
    return [source for path in paths for source in _open(local_path(path).absolute())]


def header_of(source: Source) -> Header:
    """The team whose steps a source holds, as its env gave it."""
    if isinstance(source, Recording):
        return source.header
    team = raw_team(source.team)
    return Header.of(team, Header(team).observation_spaces(), bool(source.manifest["settings"]["groups"]))


def entry_for(file: Path, run: Path) -> Json:
    """A file's line in a run's list. Either path finds it, if only the run or else both have moved."""
    return {"relative": os.path.relpath(file.resolve(), run.resolve()), "absolute": str(file)}


def _open(path: Path) -> Sequence[Source]:
    if (path / HEADER).exists():
        if not (recording := Recording(path)).models:
            raise ConfigError(f"input: the recording {path} holds no episode.")
        return [recording]
    if entries := list(read_lines(path / LIST)):
        return _recorded_by(path, entries)
    if not ((path / MARKER).exists() or (path / MANIFEST).exists()):
        problem = "is neither a recording nor a run folder" if path.exists() else "does not exist"
        raise ConfigError(f"input: {path} {problem}. `marl record` or `output` makes a recording.")
    saved = Checkpoint(path, "training")
    learner = saved.manifest["parts"].get("training", {}).get("learner_group", {}).get("learner", {})
    if not any(learner.get("replay", {}).values()):
        raise ConfigError(
            f"input: the run {path} has no steps, since it had no `output` and saved no replay. Record its "
            f"policy: marl record {path} --out FOLDER"
        )
    return [saved]


def _recorded_by(run: Path, entries: list[Json]) -> list[Recording]:
    files = defaultdict(list)
    for entry in entries:
        places = [(run.resolve() / entry["relative"]).resolve(), Path(entry["absolute"])]
        if not (file := next(filter(Path.exists, places), None)):
            raise ConfigError(
                f"input: the run {run} recorded its steps in {places[1]}, which is gone. If the recording "
                "has moved, name its folder."
            )
        files[file.parent].append(file)
    return [Recording(folder, own) for folder, own in files.items()]
