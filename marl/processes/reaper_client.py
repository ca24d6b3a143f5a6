"""This process's line to its reaper."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from marl.processes.process_tree import ProcessTree, entry_of

_lock = threading.RLock()
_pipe: int | None = None
_broods: dict[str, ProcessTree] = {}


def watch(tree: ProcessTree) -> None:
    """The brood ends when this process does. Call again after adopting more."""
    _broods[tree.mark] = tree
    known = list(tree.known.items())
    for start in range(0, len(known) or 1, 100):  # so that a line is written whole or not at all
        _tell({"mark": tree.mark, "known": known[start : start + 100]})


def forget(tree: ProcessTree) -> None:
    if _broods.pop(tree.mark, None):
        _tell({"forget": tree.mark})


def pulse(patience_s: float, stopped_s: float, crash_reason: Path | None) -> None:
    """Without another within `patience_s`, or `stopped_s` if it has been stopped, this process is killed."""
    note = crash_reason and str(crash_reason)
    _tell({"pulse": {"patience_s": patience_s, "stopped_s": stopped_s, "crash_reason": note}})


def _tell(message: dict[str, Any]) -> None:
    global _pipe
    with _lock, suppress(OSError):  # losing the safety net must not end the run
        if _pipe is None:
            _pipe = _start_reaper()
            for tree in list(_broods.values()):
                watch(tree)
        try:
            os.write(_pipe, f"{json.dumps(message)}\n".encode())
        except BrokenPipeError:  # the next message starts another
            os.close(_pipe)
            _pipe = None


def _start_reaper() -> int:
    me = entry_of(os.getpid())
    code = (
        f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
        f"from marl.processes.reaper import main; main({os.getpid()}, {me and me.born})"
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
