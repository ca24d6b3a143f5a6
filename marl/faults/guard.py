"""This process's line to its reaper."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from marl.faults.brood import Brood, entry_of

_lock = threading.RLock()
_pipe: int | None = None
_broods: dict[str, Brood] = {}


def watch(brood: Brood) -> None:
    """The brood ends when this process does. Call again after adopting more."""
    _broods[brood.mark] = brood
    known = list(brood.known.items())
    for start in range(0, len(known) or 1, 100):  # so that a line is written whole or not at all
        _tell({"mark": brood.mark, "known": known[start : start + 100]})


def forget(brood: Brood) -> None:
    if _broods.pop(brood.mark, None):
        _tell({"forget": brood.mark})


def pulse(patience_s: float, stopped_s: float, last_words: Path | None) -> None:
    """Without another within `patience_s`, or `stopped_s` if it has been stopped, this process is killed."""
    note = last_words and str(last_words)
    _tell({"pulse": {"patience_s": patience_s, "stopped_s": stopped_s, "last_words": note}})


def _tell(message: dict[str, Any]) -> None:
    global _pipe
    with _lock, suppress(OSError):  # losing the safety net must not end the run
        if _pipe is None:
            _pipe = _start_reaper()
            for brood in list(_broods.values()):
                watch(brood)
        try:
            os.write(_pipe, f"{json.dumps(message)}\n".encode())
        except BrokenPipeError:  # the next message starts another
            os.close(_pipe)
            _pipe = None


def _start_reaper() -> int:
    me = entry_of(os.getpid())
    code = (
        f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
        f"from marl.faults.reaper import main; main({os.getpid()}, {me and me.born})"
    )
    theirs, ours = os.pipe()
    try:
        subprocess.run(
            [sys.executable, "-I", "-S", "-c", code],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if not name.startswith("MARL_BROOD_")},
            cwd="/",
            start_new_session=True,
        )
    finally:
        os.close(theirs)
    os.set_blocking(ours, False)
    return ours


def _after_fork() -> None:
    global _lock, _pipe
    if _pipe is not None:
        os.close(_pipe)
    _lock, _pipe = threading.RLock(), None
    _broods.clear()


os.register_at_fork(after_in_child=_after_fork)
