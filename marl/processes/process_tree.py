"""Tracks a set of processes and their descendants. Standard library only, since the reaper imports it."""

import os
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple

GRACE_S = 3.0  # between SIGTERM and SIGKILL
# Never kill this one: the whole Python process shares it, and it exits by itself after cleaning up.
SPARED = b"multiprocessing.resource_tracker"


class Entry(NamedTuple):
    """A process, as /proc/PID/stat shows it."""

    state: str
    parent: int
    session: int
    started: int  # distinguishes a process from a later one with the same pid


def entry_of(pid: int) -> Entry | None:
    """A process's entry, or None if it has ended."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    if not fields or (fields[0] in (b"Z", b"X") and fields[17] == b"1"):  # a zombie with no live threads
        return None
    return Entry(fields[0].decode(), int(fields[1]), int(fields[3]), int(fields[19]))


def process_table() -> dict[int, Entry]:
    """Every live process, by pid."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return {pid: entry for pid in pids if (entry := entry_of(pid))}


class ProcessTree:
    """A group of processes to be killed together.

    A process is a member if it was adopted, descends from a member, is in a session that a member leads, or
    has inherited the environment variable named `mark`.
    """

    def __init__(self, mark: str = "") -> None:
        self.mark = mark or f"MARL_BROOD_{os.urandom(8).hex()}"
        self.known: dict[int, int] = {}  # start times, by pid
        self._leaders: dict[int, int] = {}  # session leaders' start times; a session outlives its leader
        self._lock = threading.RLock()

    def adopt(self, pid: int, started: int | None = None) -> None:
        """Adds a process, unless it has ended or its start time is not `started`."""
        entry = entry_of(pid)
        if entry and started in (None, entry.started):
            with self._lock:
                self.known[pid] = entry.started
                if entry.session == pid:
                    self._leaders[pid] = entry.started

    def members(self) -> list[int]:
        """The pids of the live members."""
        table, mark = process_table(), f"{self.mark}=".encode()
        with self._lock:
            for pid in table.keys() - self.known.keys() - {os.getpid()}:
                if mark in _read(pid, "environ"):
                    self.known[pid] = table[pid].started
            return [pid for pid in self.follow(table) if SPARED not in _read(pid, "cmdline")]

    def follow(self, table: dict[int, Entry]) -> list[int]:
        """Adds the members' descendants, before they can be orphaned, and returns every member's pid."""
        with self._lock:
            alive = {(pid, entry.started) for pid, entry in table.items()}
            known = {pid: started for pid, started in self.known.items() if (pid, started) in alive}
            sessions = {entry.session for entry in table.values()}
            leaders = {
                pid: started
                for pid, started in self._leaders.items()
                if pid in sessions and (pid not in table or (pid, started) in alive)
            }
            while True:
                leaders |= {pid: started for pid, started in known.items() if table[pid].session == pid}
                found = {
                    pid: entry.started
                    for pid, entry in table.items()
                    if pid not in known and (entry.parent in known or entry.session in leaders)
                }
                if not found:
                    self.known, self._leaders = known, leaders
                    return list(known)
                known |= found

    def end(self, gently: bool = True) -> None:
        """Kills every member, with SIGTERM first if `gently`. Repeats, in case a dying one starts another."""
        kills = [signal.SIGKILL] * 3
        for number in [signal.SIGTERM, *kills] if gently else kills:
            if not (members := self.members()):
                return
            for pid in members:
                with suppress(OSError):
                    os.kill(pid, number)
                    os.kill(pid, signal.SIGCONT)  # a stopped process would not handle SIGTERM
            deadline = time.monotonic() + GRACE_S
            while any(map(entry_of, members)) and time.monotonic() < deadline:
                time.sleep(0.005)


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""
