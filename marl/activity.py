"""What this process is busy with, and a line that says so whenever a command has been silent for a while."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

FIRST_S, EVERY_S = 6, 20  # of silence, before the first line and before each later one


class _State:
    """The present activity, when it began, and when the next line is due."""

    activity, began, due = "", 0.0, 0.0


def begin(activity: str) -> None:
    """Notes what the command does from now on, as a sentence without its full stop."""
    _State.activity, _State.began = activity, time.monotonic()


def reword(activity: str) -> None:
    """Describes the present activity anew, as when it has come further, and keeps its clock running."""
    _State.activity = activity


def shown() -> None:
    """Notes that the command has shown progress of its own, which puts off the next line."""
    _State.due = time.monotonic() + EVERY_S


@contextmanager
def announcing(stream: Literal["stdout", "stderr"]) -> Iterator[None]:
    """Breaks every long silence in a block, with the activity and how long it has lasted."""
    is_over, caller = threading.Event(), threading.get_ident()

    def announce() -> None:
        while not is_over.wait(min(max(_State.due - time.monotonic(), 0), FIRST_S)):
            if (now := time.monotonic()) >= _State.due:
                shown()
                if not _is_at_a_prompt(caller):
                    with suppress(OSError, ValueError):  # a closed terminal
                        # Looked up each time, since a live table replaces the stream.
                        (file := getattr(sys, stream)).write(
                            f"{_State.activity} ({now - _State.began:.0f} s)\n"
                        )
                        file.flush()

    begin("Starting")
    _State.due = _State.began + FIRST_S
    threading.Thread(target=announce, name="marl-activity", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _is_at_a_prompt(thread: int) -> bool:
    """Whether the thread waits in a debugger, as after `breakpoint()` in local mode."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return any(frame.f_globals.get("__name__") == "bdb" for frame, _ in frames)
