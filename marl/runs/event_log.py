"""Where a run's events end up: `events.jsonl`, the screen, `logs/faults.log` and `quarantine/`."""

import json
import logging
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from marl.files import LineFile
from marl.processes.events import Event
from marl.schema.secrets import scrubbed

logger = logging.getLogger("marl")
SHOWN, WRITTEN = 10, 500  # the most events of one kind in one minute
LAST_SHOWN = " For up to a minute, more like this go to events.jsonl alone."
KEPT_SAMPLES, KEPT_TRACEBACKS = 20, 100


class EventLog:
    """A run's log of events. It limits how much a recurring fault can write, and never raises."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lines = folder, LineFile(folder / "events.jsonl")
        self.counts: Counter[str] = Counter()
        self._this_minute: Counter[str] = Counter()
        self._minute_began = time.monotonic()
        self._places: set[tuple[str, ...]] = set()  # of the tracebacks that are logged already
        self._samples = len(list(folder.glob("quarantine/*.npz")))

    def note(self, kind: str, message: str, **facts: object) -> None:
        """Records one event of this process."""
        self.record([Event(kind, message, facts)])

    def record(self, events: Iterable[Event]) -> None:
        """Counts the events, and shows and writes those within this minute's limits."""
        for event in events:
            event = replace(event, message=scrubbed(event.message), traceback=scrubbed(event.traceback))
            if time.monotonic() - self._minute_began > 60:
                self._this_minute, self._minute_began = Counter(), time.monotonic()
            self.counts[event.kind] += 1
            self._this_minute[event.kind] += 1
            if (count := self._this_minute[event.kind]) <= SHOWN:
                logger.warning("%s%s", event.message, LAST_SHOWN if count == SHOWN else "")
            if count <= WRITTEN:
                self.write(event)

    def write(self, event: Event) -> None:
        """Writes an event, without counting or showing it."""
        row = {"time": event.time, "kind": event.kind, "message": event.message, **event.facts}
        with suppress(OSError):
            self._log_traceback(event)
            if event.sample and self._samples < KEPT_SAMPLES:
                self._samples += 1
                file = self._folder / "quarantine" / f"{self._samples:03d}.npz"
                file.parent.mkdir(exist_ok=True)
                np.savez(file, message=event.message, **event.sample)
                row["sample"] = f"quarantine/{file.name}"
        self._lines.append(json.dumps(row))

    def _log_traceback(self, event: Event) -> None:
        place = tuple(line for line in event.traceback.splitlines() if line.startswith("  File "))
        if place and place not in self._places and len(self._places) < KEPT_TRACEBACKS:
            self._places.add(place)
            (self._folder / "logs").mkdir(exist_ok=True)
            with (self._folder / "logs/faults.log").open("a", encoding="utf-8") as log:
                log.write(f"{time.ctime(event.time)}: {event.message}\n{event.traceback}\n")
