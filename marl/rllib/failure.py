"""Carrying an exception from a remote process to the trainer, with its type and its traceback."""

import pickle
import traceback
from typing import Any, NoReturn

from ray import cloudpickle

from marl.errors import EnvError


class RemoteTraceback(Exception):
    pass


class Failure:
    """Returned, not raised: RLlib would log a raised error whole and take the actor out of service."""

    def __init__(self, error: Exception) -> None:
        self._text = "".join(traceback.format_exception(error))
        self._summary = "".join(traceback.format_exception_only(error)).strip()
        try:
            self._pickled = cloudpickle.dumps(error)
        except Exception:
            self._pickled = b""

    def throw(self) -> NoReturn:
        try:
            error = pickle.loads(self._pickled)
        except Exception:  # many exception classes do not survive pickling
            error = EnvError(self._summary)
        raise error from RemoteTraceback(f"\n{self._text}")


def unwrap(results: list[Any]) -> list[Any]:
    for result in results:
        if isinstance(result, Failure):
            result.throw()
    return results
