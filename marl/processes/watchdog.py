"""Deadlines for code that may hang. It is interrupted first; if that fails, its process ends."""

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


class Overdue(EnvError):
    pass


class Stuck(BaseException):
    """Gets past an `except Exception` that swallowed Overdue."""


class Timer:
    """Times the calls of one thread. Without `on_expiry`, they are interrupted by a signal."""

    def __init__(self, name: str, on_expiry: Callable[[Overdue], None] | None) -> None:
        self.name, self.on_expiry = name, on_expiry
        self.due, self.strikes, self.thread = math.inf, 0, 0
        self._limit_s, self._activity, self._setting = math.inf, "", ""

    def start(self, activity: str, limit_s: float, setting: str = "step_timeout_s") -> None:
        self._limit_s, self._activity, self._setting, self.strikes = limit_s, activity, setting, 0
        self.thread, self.due = threading.get_ident(), time.monotonic() + limit_s

    def stop(self) -> None:
        self.due = math.inf

    def wind(self) -> None:
        if self.due < math.inf:
            self.due = time.monotonic() + self._limit_s

    def complaint(self) -> str:
        return f"{self._activity.capitalize()} took more than {self._setting}={self._limit_s:g}."


def progress() -> None:
    """For waits that have a limit of their own: gives this thread's call its whole time again."""
    for timer in list(_timers):
        if timer.thread == threading.get_ident():
            timer.wind()


def extend(seconds: float) -> None:
    """Leaves a wait out of this thread's call."""
    for timer in list(_timers):
        if timer.thread == threading.get_ident():
            timer.due += seconds


class Watchdog:
    """With `last_words`, the process can be replaced: it ends when it is stuck, and notes why there."""

    def __init__(
        self, step_s: float | None = None, start_s: float | None = None, crash_reason: Path | None = None
    ) -> None:
        self.step_s, self.start_s, self._last_words = step_s or math.inf, start_s or math.inf, crash_reason
        self.chores: list[Callable[[], object]] = []  # run about twice a second
        self._own: list[Timer] = []
        self._interrupted: Timer | None = None
        self._armed = False
        self._patient: list[object] = []
        self._closed = threading.Event()

    def start(self, patient: bool = False) -> None:
        self._patient += [None] * patient
        if self._last_words:
            with suppress(OSError):
                self._last_words.parent.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self._patrol, name="marl-watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for timer in list(self._own):
            self.discard(timer)

    def timer(self, name: str, on_expiry: Callable[[Overdue], None] | None = None) -> Timer:
        timer = Timer(name, on_expiry)
        if self.step_s < math.inf or self.start_s < math.inf:
            self._own.append(timer)
            _timers.append(timer)
        return timer

    def discard(self, timer: Timer) -> None:
        for timers in (self._own, _timers):
            with suppress(ValueError):
                timers.remove(timer)

    @contextmanager
    def armed(self) -> Iterator[None]:
        """A signal interrupts sleeps, sockets and locks, but only on the main thread, which Ray uses."""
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
    def patient(self) -> Iterator[None]:
        """For start-up, when an import may keep even the watchdog's thread from running."""
        self._patient.append(None)
        self._pulse()
        try:
            yield
        finally:
            self._patient.pop()
            self._pulse()  # or a freeze before the next one would get start-up's patience

    def _interrupt(self, number: int, frame: object) -> None:
        timer, self._interrupted = self._interrupted, None
        if timer is not None and timer.strikes and timer.due < math.inf:
            raise (Overdue if timer.strikes == 1 else Stuck)(timer.complaint())

    def _patrol(self) -> None:
        ticks, last = 0, time.monotonic()
        while not self._closed.wait(TICK_S):
            now = time.monotonic()
            for timer in list(self._own):
                if now - last > 10 * GRACE_S and not timer.strikes:  # the whole job was suspended
                    timer.wind()
                elif now > timer.due:
                    self._strike(timer)
            ticks, last = ticks + 1, now
            if ticks % 5 == 1:
                self._pulse()
                for chore in self.chores:
                    with suppress(Exception):
                        chore()
        if self._last_words:
            reaper_client.pulse(math.inf, math.inf, None)

    def _strike(self, timer: Timer) -> None:
        timer.strikes, timer.due = timer.strikes + 1, time.monotonic() + GRACE_S
        if timer.strikes > 1 and self._last_words:
            frame = sys._current_frames().get(timer.thread)
            stack = traceback.extract_stack(frame) if frame else []
            place = f" at {stack[-1].filename}:{stack[-1].lineno}" if stack else ""
            with suppress(OSError):
                self._last_words.write_text(f"{timer.name} was stuck{place}. {timer.complaint()}")
            os._exit(1)
        if timer.on_expiry is not None:
            if timer.strikes == 1:
                timer.on_expiry(Overdue(timer.complaint()))
        elif self._armed and timer.thread == threading.main_thread().ident:
            self._interrupted = timer
            signal.pthread_kill(timer.thread, signal.SIGALRM)

    def _pulse(self) -> None:
        if self._last_words and not self._closed.is_set():
            stopped_s = self.step_s + 1  # pulses are half a second apart
            patience_s = max(self.start_s if self._patient else 0, self.step_s) + 2 * GRACE_S
            reaper_client.pulse(patience_s, stopped_s, self._last_words)
