"""A per-process queue of events for the run's log. Each reply to the trainer carries the queued ones."""

import time
import traceback
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from marl.errors import MarlError
from marl.schema.secrets import scrubbed

LONGEST_CAUSE, LONGEST_TEXT = 300, 8000


@dataclass
class Event:
    """One entry for the run's event log, such as a restart or a dropped episode."""

    kind: str
    message: str
    facts: Mapping[str, object] = field(default_factory=dict)
    traceback: str = ""
    sample: Mapping[str, Any] = field(default_factory=dict)  # arrays, for the quarantine folder
    time: float = field(default_factory=time.time)


_outbox: deque[Event] = deque(maxlen=1000)


def report(kind: str, message: str, error: BaseException | None = None, **facts: object) -> None:
    """Queues an event, with the traceback and the sample of `error`."""
    trace = "".join(traceback.format_exception(error)) if error else ""
    _outbox.append(Event(kind, message, facts, trace, getattr(error, "sample", {})))


def drain() -> list[Event]:
    """Removes and returns the queued events."""
    drained = []
    with suppress(IndexError):  # other threads drain too
        while True:
            drained.append(_outbox.popleft())
    return drained


def forward(happened: list[Event]) -> None:
    """Queues another process's events."""
    _outbox.extend(happened)


def text_of(error: BaseException) -> str:
    """An error's message and notes, with secrets removed. The class name is left out for marl's errors."""
    text = str(error) if isinstance(error, MarlError) else f"{type(error).__name__}: {error}"
    notes = map(scrubbed, getattr(error, "__notes__", []))
    return "\n".join([scrubbed(text)[:LONGEST_TEXT], *notes]).strip()


def cause_of(error: BaseException) -> str:
    """An error as one short sentence."""
    line = text_of(error).split("\n")[0].rstrip(":. ")
    return f"{line[:LONGEST_CAUSE]}{'...' if len(line) > LONGEST_CAUSE else '.'}"
