"""Carrying an exception from a remote process to the trainer, with its type and its traceback."""

import pickle
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

from ray import cloudpickle

from marl.cluster.shipping import explain_missing_files
from marl.errors import EnvError, GaveUp, RemoteTraceback
from marl.processes.events import text_of

T = TypeVar("T")


class Failure:
    """An exception sent as a return value. RLlib would log a raised one in full, and drop the actor."""

    def __init__(self, error: Exception) -> None:
        explain_missing_files(error)
        self._text = "".join(traceback.format_exception(error))
        self.summary = text_of(error)
        self.gave_up = isinstance(error, GaveUp)
        try:
            self._pickled = cloudpickle.dumps(error)
        except Exception:
            self._pickled = b""

    def throw(self) -> NoReturn:
        """Re-raises the exception in this process."""
        try:
            error = pickle.loads(self._pickled)
        except Exception:  # many exception classes do not survive pickling
            error = EnvError(self.summary)
        raise error from self.origin()

    def origin(self) -> RemoteTraceback:
        """The remote traceback, as an exception to chain from."""
        return RemoteTraceback(f"\n{self._text}")


def attempt(function: Callable[..., T], /, *arguments: object, **keywords: object) -> T | Failure:
    """Calls `function`, and returns its result, or a Failure if it raises."""
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        return Failure(error)


def crash_reason(note: Path) -> str:
    """Reads and deletes the note that a watchdog left when it killed its process. Empty if there is none."""
    try:
        text = note.read_text()
        note.unlink()
    except OSError:
        return ""
    return text


def unwrap(result: T | Failure) -> T:
    """Returns the result of `attempt`, or raises it if it is a Failure."""
    if isinstance(result, Failure):
        result.throw()
    return result
