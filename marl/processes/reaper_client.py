"""Starting this process's reaper, and sending it messages."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from marl.processes.process_tree import ProcessTree, entry_of

_lock = threading.RLock()
_pipe: int | None = None
_trees: dict[str, ProcessTree] = {}


def watch(tree: ProcessTree) -> None:
    """Tells the reaper to kill `tree` when this process ends. Call it again after adopting processes."""
    _trees[tree.mark] = tree
    known = list(tree.known.items())
    for start in range(0, len(known) or 1, 100):  # short lines, so that each write is atomic
        _send({"mark": tree.mark, "known": known[start : start + 100]})


def forget(tree: ProcessTree) -> None:
    """Undoes `watch`."""
    if _trees.pop(tree.mark, None):
        _send({"forget": tree.mark})


def heartbeat(timeout_s: float, stopped_s: float, crash_reason: Path | None) -> None:
    """Tells the reaper to kill this process after `timeout_s` with no heartbeat, or `stopped_s` stopped."""
    note = str(crash_reason) if crash_reason else None
    _send({"heartbeat": {"timeout_s": timeout_s, "stopped_s": stopped_s, "crash_reason": note}})


def _send(message: dict[str, object]) -> None:
    global _pipe
    with _lock, suppress(OSError):  # losing the safety net must not end the run
        if _pipe is None:
            _pipe = _start_reaper()
            for tree in list(_trees.values()):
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
        f"from marl.processes.reaper import main; main({os.getpid()}, {me and me.started})"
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
    _trees.clear()


os.register_at_fork(after_in_child=_after_fork)
