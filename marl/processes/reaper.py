"""A small helper that ends its owner's broods once the owner is dead, and the owner if it freezes.

It imports only the standard library and brood.py. guard.py starts it, and sends it lines of JSON.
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

TICK_S = 0.25


class Reaper:
    def __init__(self, owner: int, born: int) -> None:
        self._owner, self._born = owner, born
        self._broods: dict[str, ProcessTree] = {}
        self._pulse: dict[str, Any] = {"patience_s": math.inf, "stopped_s": math.inf}
        self._silence_s, self._next_look, self._unread = 0.0, 0.0, b""

    def run(self) -> None:
        # The pipe alone would not do: a forked child keeps it open.
        while self._listen() and (owner := entry_of(self._owner)) and owner.born == self._born:
            self._check_pulse(owner)
            if (start := time.monotonic()) > self._next_look:
                table = process_table()
                for tree in self._broods.values():
                    tree.follow(table)
                self._next_look = start + max(
                    1.0, 200 * (time.monotonic() - start)
                )  # cheap on a big node too
        for tree in self._broods.values():
            tree.end(gently=False)

    def _listen(self) -> bool:
        if not select.select([0], [], [], TICK_S)[0]:
            self._silence_s += TICK_S  # not the clock: a suspended job has not frozen
            return True
        received = os.read(0, 1 << 16)
        *lines, self._unread = (self._unread + received).split(b"\n")
        for message in map(json.loads, lines):
            if "pulse" in message:
                self._pulse, self._silence_s = message["pulse"], 0.0
            elif "forget" in message:
                self._broods.pop(message["forget"], None)
            else:
                tree = self._broods.setdefault(message["mark"], ProcessTree(message["mark"]))
                for pid, born in message["known"]:
                    tree.adopt(pid, born)
        return bool(received)

    def _check_pulse(self, owner: Entry) -> None:
        if owner.state == "t":  # under a debugger
            return
        if self._silence_s > self._pulse["stopped_s" if owner.state == "T" else "patience_s"]:
            with suppress(OSError, TypeError), open(self._pulse["crash_reason"], "w") as file:
                file.write(f"It was frozen for {self._silence_s:.0f} s, past step_timeout_s.")
            with suppress(OSError):
                os.kill(self._owner, signal.SIGKILL)


def main(owner: int, born: int) -> None:
    if not os.fork():  # Ray kills a worker's direct children, so do not be one
        Reaper(owner, born).run()
