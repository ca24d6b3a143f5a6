"""Decides which of a project's files may be uploaded to a cluster."""

import glob
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from marl.errors import ConfigError

MOST_ENTRIES = 50_000  # how many entries to scan per root, which may be a whole home folder
NOT_CODE = ("pyvenv.cfg", "conda-meta", "run.json")  # files that mark a virtual environment or a run folder
Rules = list[tuple[Path, GitIgnoreSpec]]  # each with its base folder; the last match wins


def open_files(tops: Sequence[Path]) -> dict[Path, Path]:
    """Maps relative name to path, for the files under `tops` that are neither hidden nor ignored by git.

    The first root to have a name wins. A symlink adds only files that are also eligible at their real path.
    """
    entries = [(top, entry) for top in tops for entry in _entries(top)]
    real = sorted({entry for _, entry in entries if not entry.is_symlink()})
    found: dict[Path, Path] = {}
    for top, entry in entries:
        if not entry.is_symlink():
            found.setdefault(entry.relative_to(top), entry)
        elif _is_inside(entry, tops):
            target = entry.resolve()
            for file in (each for each in real if each.is_relative_to(target)):
                found.setdefault(entry.relative_to(top) / file.relative_to(target), file)
    return found


def named_files(pattern: str, tops: Sequence[Path]) -> dict[Path, Path]:
    """The files that one `ship_files` entry matches. A folder matches all its files that are not hidden."""
    found: dict[Path, Path] = {}
    for top in tops:
        path = top / os.path.expanduser(pattern)
        matches = [path] if path.exists() else glob.glob(pattern, root_dir=top, recursive=True)
        for match in (Path(os.path.normpath(top / each)) for each in matches):
            if not (match.is_relative_to(top) and _is_inside(match, tops)):
                continue
            inside = glob.glob("**", root_dir=match, recursive=True) if match.is_dir() else [""]
            for file in (match / each for each in sorted(inside)):
                if file.is_file() and _is_inside(file, tops):
                    found.setdefault(file.relative_to(top), file.resolve())
    if not found:
        raise ConfigError(
            f"ship_files: {pattern!r} matches no file in {', '.join(map(str, tops))}. Paths and links "
            "that lead outside are not followed. Move the file in, or keep it at the same path on every node."
        )
    return found


def _is_inside(path: Path, tops: Sequence[Path]) -> bool:
    return any(Path(os.path.realpath(path)).is_relative_to(top) for top in tops)


def _entries(top: Path) -> Iterator[Path]:
    """Yields the eligible files and symlinks under `top`, breadth first, without following links."""
    folders, seen = [(top, _outer_rules(top))], 0
    while folders and seen < MOST_ENTRIES:
        folder, rules = folders.pop(0)
        rules = [*rules, (folder, GitIgnoreSpec.from_lines(_lines(folder / ".gitignore")))]
        entries: list[Path] = []
        with suppress(OSError):
            entries = sorted(folder.iterdir())
        seen += len(entries)
        for entry in entries:
            # Nodes have their own marl, and a checkout's copy would shadow it.
            if entry.name.startswith(".") or entry.name == "__pycache__" or entry == top / "marl":
                continue
            is_folder = os.path.isdir(entry)
            if _is_ignored(entry, is_folder, rules):
                continue
            if os.path.isfile(entry) or (is_folder and entry.is_symlink()):
                yield entry
            elif is_folder and not any(os.path.exists(entry / name) for name in NOT_CODE):
                folders.append((entry, rules))


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(f"{path.relative_to(base)}{'/' if is_folder else ''}").include
        if verdict is not None:
            return verdict
    return False


def _outer_rules(top: Path) -> Rules:
    """Git's ignore rules from outside `top`, except any that would ignore `top` itself."""
    root = next((each for each in (top, *top.parents) if os.path.exists(each / ".git")), top)
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    files = [
        (root, root / (_git(root, "config", "--path", "core.excludesFile") or settings / "git/ignore")),
        (root, root / (_git(root, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude")),
        *((each, each / ".gitignore") for each in reversed(top.parents) if each.is_relative_to(root)),
    ]

    def spares_top(base: Path, line: str) -> bool:
        return base == top or not _is_ignored(top, True, [(base, GitIgnoreSpec.from_lines([line]))])

    return [
        (base, GitIgnoreSpec.from_lines([line for line in _lines(file) if spares_top(base, line)]))
        for base, file in files
    ]


def _git(folder: Path, *words: str) -> str:
    """The output of a git command, or "" if it fails or git is not installed."""
    with suppress(OSError):
        return subprocess.run(["git", *words], cwd=folder, capture_output=True, text=True).stdout.strip()
    return ""


def _lines(file: Path) -> list[str]:
    """The patterns in a gitignore file, skipping malformed ones as git does."""
    lines = []
    with suppress(OSError):
        for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
            with suppress(ValueError):
                GitIgnoreSpec.from_lines([line])
                lines.append(line)
    return lines
