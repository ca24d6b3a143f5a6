"""Timeouts for code that may hang. The code is interrupted first; if that fails, its process exits."""

import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from marl.errors import EnvError
from marl.processes import reaper_client

TICK_S = 0.1
GRACE_S = 3.0  # for interrupted code to return
_timers: list["Timer"] = []
on_progress: list[Callable[[], object]] = []  # lets an env process extend its runner's timer


class Overdue(EnvError):
    """A call has missed its deadline."""


class Stuck(BaseException):
    """Raised when an `except Exception` has swallowed an Overdue, and the call still has not returned."""


class Timer:
    """Times one thread's calls. An overdue call triggers `on_expiry`, or else is interrupted by a signal."""

    def __init__(self, name: str, on_expiry: Callable[[Overdue], None] | None) -> None:
        self.name, self.on_expiry = name, on_expiry
        self.due, self.expiries, self.thread = math.inf, 0, 0
        self._limit_s, self._activity, self._setting = math.inf, "", ""

    def start(self, activity: str, limit_s: float, setting: str = "step_timeout_s") -> None:
        """Starts timing a call on this thread. `setting` names the limit in messages."""
        self._limit_s, self._activity, self._setting, self.expiries = limit_s, activity, setting, 0
        self.thread, self.due = threading.get_ident(), time.monotonic() + limit_s

    def stop(self) -> None:
        """Stops timing the current call."""
        self.due = math.inf

    def renew(self) -> None:
        """Restarts the running call's time limit."""
        if self.due < math.inf:
            self.due = time.monotonic() + self._limit_s

    def message(self) -> str:
        """A sentence that says which time limit was exceeded."""
        return f"{self._activity.capitalize()} took more than {self._setting}={self._limit_s:g}."


def progress() -> None:
    """Restarts the time limit of this thread's call. Use it during a wait that has its own timeout."""
    for timer in list(_timers):
        if timer.thread == threading.get_ident():
            timer.renew()
    if threading.current_thread() is threading.main_thread():
        for tell in on_progress:
            tell()


def extend(seconds: float) -> None:
    """Adds `seconds` to the deadline of this thread's call."""
    for timer in list(_timers):
        if timer.thread == threading.get_ident():
            timer.due += seconds


class Watchdog:
    """A thread that enforces timers. Given a `crash_reason` file, it kills a stuck process and says why."""

    def __init__(
        self, step_s: float | None = None, start_s: float | None = None, crash_reason: Path | None = None
    ) -> None:
        self.step_s, self.start_s, self._crash_file = step_s or math.inf, start_s or math.inf, crash_reason
        self.chores: list[Callable[[], object]] = []  # run about twice a second
        self._own: list[Timer] = []
        self._interrupted: Timer | None = None
        self._armed = False
        self._starting: list[None] = []  # a counter that threads can change without a lock
        self._closed = threading.Event()

    def start(self, always_starting: bool = False) -> None:
        """Starts the thread. With `always_starting`, the longer start-up limit on a freeze always applies."""
        if always_starting:
            self._starting.append(None)
        if self._crash_file:
            with suppress(OSError):
                self._crash_file.parent.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self._monitor, name="marl-watchdog", daemon=True).start()

    def close(self) -> None:
        """Ends the thread, and discards its timers."""
        self._closed.set()
        for timer in list(self._own):
            self.discard(timer)

    def timer(self, name: str, on_expiry: Callable[[Overdue], None] | None = None) -> Timer:
        """Creates a timer, which is enforced if either time limit is set."""
        timer = Timer(name, on_expiry)
        if self.step_s < math.inf or self.start_s < math.inf:
            self._own.append(timer)
            _timers.append(timer)
        return timer

    def discard(self, timer: Timer) -> None:
        """Stops watching a timer."""
        for timers in (self._own, _timers):
            with suppress(ValueError):
                timers.remove(timer)

    @contextmanager
    def armed(self) -> Iterator[None]:
        """Lets SIGALRM interrupt blocking calls in the block. Works only on the main thread."""
        if self._armed or threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier, self._armed = signal.signal(signal.SIGALRM, self._interrupt), True
        try:
            yield
        finally:
            self._armed = False
            signal.signal(signal.SIGALRM, earlier)

    @contextmanager
    def starting_up(self) -> Iterator[None]:
        """Applies the longer start-up limit on a freeze, since an import can block even this thread."""
        self._starting.append(None)
        self._heartbeat()
        try:
            yield
        finally:
            self._starting.pop()
            self._heartbeat()  # so that the shorter limit applies again at once

    def _interrupt(self, number: int, frame: object) -> None:
        timer, self._interrupted = self._interrupted, None
        if timer is not None and timer.expiries and timer.due < math.inf:
            raise (Overdue if timer.expiries == 1 else Stuck)(timer.message())

    def _monitor(self) -> None:
        ticks, last = 0, time.monotonic()
        while not self._closed.wait(TICK_S):
            now = time.monotonic()
            for timer in list(self._own):
                if now - last > 10 * GRACE_S and not timer.expiries:  # the whole job was suspended
                    timer.renew()
                elif now > timer.due:
                    self._expire(timer)
            ticks, last = ticks + 1, now
            if ticks % 5 == 1:
                self._heartbeat()
                for task in self.chores:
                    with suppress(Exception):
                        task()
        if self._crash_file:
            reaper_client.heartbeat(math.inf, math.inf, None)

    def _expire(self, timer: Timer) -> None:
        timer.expiries, timer.due = timer.expiries + 1, time.monotonic() + GRACE_S
        if timer.expiries > 1 and self._crash_file:
            frame = sys._current_frames().get(timer.thread)
            stack = traceback.extract_stack(frame) if frame else []
            place = f" at {stack[-1].filename}:{stack[-1].lineno}" if stack else ""
            with suppress(OSError):
                self._crash_file.write_text(f"{timer.name} was stuck{place}. {timer.message()}")
            os._exit(1)
        if timer.on_expiry is not None:
            if timer.expiries == 1:
                timer.on_expiry(Overdue(timer.message()))
        elif self._armed and timer.thread == threading.main_thread().ident:
            self._interrupted = timer
            signal.pthread_kill(timer.thread, signal.SIGALRM)

    def _heartbeat(self) -> None:
        if self._crash_file and not self._closed.is_set():
            timeout_s = max(self.start_s if self._starting else 0, self.step_s) + 2 * GRACE_S
            reaper_client.heartbeat(timeout_s, self.step_s, self._crash_file)
