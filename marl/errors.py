"""The exceptions that marl raises. Each message says what was wrong, where, and what to do."""

import difflib
from collections.abc import Iterable, Mapping

__all__ = [
    "ConfigError",
    "EnvError",
    "MarlError",
    "PlacementError",
    "SimulatorError",
    "UnrealCVError",
    "UnrealCVTimeout",
    "WeightsError",
]


class MarlError(Exception):
    """The base class of marl's own exceptions."""


class ConfigError(MarlError, ValueError):
    """An experiment, a run folder or a checkpoint is invalid. Raised before training starts."""


class PlacementError(ConfigError):
    """The experiment asks for more CPUs or GPUs than are available."""


class EnvError(MarlError, RuntimeError):
    """An env failed, or returned something that its API or its declared spaces do not allow."""


class GaveUp(EnvError):
    """An env or a runner kept failing, however often it was restarted."""


class BadSample(EnvError):
    """An env returned data that is unfit to learn from, but it can keep running. `sample` has the arrays."""

    def __init__(self, message: str, sample: Mapping[str, object] | None = None) -> None:
        super().__init__(message)
        self.sample = sample or {}


class TooManyRows(BadSample, ConfigError):
    """A Sequence observation is longer than `max_observed_rows`. Training drops only that episode."""


class WeightsError(MarlError, ValueError):
    """A weights file is missing, unreadable or made for another model."""


class SimulatorError(MarlError, RuntimeError):
    """A simulator did not start."""


class UnrealCVError(SimulatorError):
    """An UnrealCV request failed."""


class UnrealCVTimeout(UnrealCVError, TimeoutError):
    """An UnrealCV reply missed its deadline."""


class UnrealCVRefusal(UnrealCVError):
    """The UnrealCV server replied with an error, or with something other than what was requested."""


class RemoteTraceback(Exception):
    """The text of a traceback from another process."""


class Stopped(BaseException):
    """Raised in an env's thread to end it when the envs are closed."""


class Refused(ConfigError):
    """Invalid settings. `problems` maps each message to its keys, so that a file and line can be added."""

    def __init__(self, problems: Mapping[str, tuple[str, ...]]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems

    def __reduce__(self) -> tuple[object, ...]:
        return Refused, (self.problems,), vars(self)


INCURABLE = (ConfigError, WeightsError)  # errors that restarting the env cannot fix


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A "Did you mean ...?" sentence with the closest known name, or "" if none is close."""
    by_lower = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name.lower(), list(by_lower), n=1, cutoff=cutoff)
    return f" Did you mean {by_lower[matches[0]]!r}?" if matches else ""
