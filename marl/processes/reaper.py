"""The reaper: a small process that kills its owner's children if the owner dies, and the owner if it freezes.

It imports only the standard library and process_tree.py. reaper_client.py starts it, and sends it JSON lines.
"""

import json
import math
import os
import select
import signal
import time
from contextlib import suppress
from typing import Any

from marl.processes.process_tree import Entry, ProcessTree, entry_of, process_table

TICK_S = 0.1


class Reaper:
    """Watches one owner, and reads its messages from stdin."""

    def __init__(self, owner: int, started: int) -> None:
        self._owner, self._started = owner, started
        self._trees: dict[str, ProcessTree] = {}
        self._heartbeat: dict[str, Any] = {"timeout_s": math.inf, "stopped_s": math.inf}
        self._silence_s, self._next_scan, self._unread = 0.0, 0.0, b""
        self._running_at_s = 0.0  # `_silence_s` when the owner was last seen running

    def run(self) -> None:
        """Follows the trees until the owner is gone, and then ends them."""
        # Waiting for EOF on the pipe is not enough, since a forked child keeps it open.
        while self._listen() and (owner := entry_of(self._owner)) and owner.started == self._started:
            self._kill_if_frozen(owner)
            if (start := time.monotonic()) > self._next_scan:
                table = process_table()
                for tree in self._trees.values():
                    tree.follow(table)
                self._next_scan = start + max(1.0, 200 * (time.monotonic() - start))  # cheap on any node
        for tree in self._trees.values():
            tree.end(gently=False)

    def _listen(self) -> bool:
        if not select.select([0], [], [], TICK_S)[0]:
            self._silence_s += TICK_S  # count ticks, not wall time: a suspended job has not frozen
            return True
        received = os.read(0, 1 << 16)
        *lines, self._unread = (self._unread + received).split(b"\n")
        for message in map(json.loads, lines):
            if "heartbeat" in message:
                self._heartbeat, self._silence_s, self._running_at_s = message["heartbeat"], 0.0, 0.0
            elif "forget" in message:
                self._trees.pop(message["forget"], None)
            else:
                tree = self._trees.setdefault(message["mark"], ProcessTree(message["mark"]))
                for pid, started in message["known"]:
                    tree.adopt(pid, started)
        return bool(received)

    def _kill_if_frozen(self, owner: Entry) -> None:
        if owner.state == "t":  # under a debugger
            return
        if owner.state != "T":
            self._running_at_s = self._silence_s
        stopped_s = self._silence_s - self._running_at_s
        if stopped_s > self._heartbeat["stopped_s"] or self._silence_s > self._heartbeat["timeout_s"]:
            with suppress(OSError, TypeError), open(self._heartbeat["crash_reason"], "w") as file:
                file.write(f"It was frozen for {self._silence_s:.0f} s, past step_timeout_s.")
            with suppress(OSError):
                os.kill(self._owner, signal.SIGKILL)


def main(owner: int, started: int) -> None:
    """Forks the reaper, and returns."""
    if not os.fork():  # Ray kills a worker's direct children, so do not be one
        Reaper(owner, started).run()
