"""Ends a process's simulators if that process dies without closing them.

This file also runs as a script, in a helper that waits for its owner's pipe to close. It imports only the
standard library, so that the helper is small.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_lock = threading.Lock()
_helper: subprocess.Popen[bytes] | None = None


def watch(group: int) -> None:
    _tell(f"+{group}\n")


def forget(group: int) -> None:
    _tell(f"-{group}\n")


def _tell(line: str) -> None:
    global _helper
    with _lock:
        if _helper is None:
            _helper = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                start_new_session=True,
            )
            _helper.wait()
        assert _helper.stdin is not None
        with suppress(BrokenPipeError):  # losing the safety net must not end the run
            _helper.stdin.write(line.encode())


def _reap() -> None:
    if os.fork():  # Ray kills a worker's direct children, so do not be one
        return
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    _reap()
