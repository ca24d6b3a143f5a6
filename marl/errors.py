"""The errors that marl raises on purpose. Each says what was wrong, where, and what to do."""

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
    """The base of marl's own errors."""


class ConfigError(MarlError, ValueError):
    """An experiment, a run folder or a checkpoint is refused before training starts."""


class PlacementError(ConfigError):
    """The processes do not fit the CPUs and GPUs that there are."""


class EnvError(MarlError, RuntimeError):
    """An env broke its contract."""


class GaveUp(EnvError):
    """Restarts did not help."""


class BadSample(EnvError):
    """Data that must not be learned from, though the env may go on. `sample` holds arrays to inspect."""

    def __init__(self, message: str, sample: Mapping[str, object] | None = None) -> None:
        super().__init__(message)
        self.sample = sample or {}


class TooManyRows(BadSample, ConfigError):
    """An observed Sequence is longer than `max_observed_rows`. In training that costs only its episode."""


class WeightsError(MarlError, ValueError):
    """A weights file is missing, unreadable or made for another model."""


class SimulatorError(MarlError, RuntimeError):
    """A simulator did not start."""


class UnrealCVError(SimulatorError):
    """An UnrealCV request failed."""


class UnrealCVTimeout(UnrealCVError, TimeoutError):
    """An UnrealCV reply missed its deadline."""


class UnrealCVRefusal(UnrealCVError):
    """The server answered, but not with what was asked for."""


class RemoteTraceback(Exception):
    """The text of a traceback from another process."""


class Stopped(BaseException):
    """Ends a thread whose envs are being closed."""


class Refused(ConfigError):
    """Settings that are refused. Each problem knows its keys, so that their file and line can be added."""

    def __init__(self, problems: Mapping[str, tuple[str, ...]]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems

    def __reduce__(self) -> tuple[object, ...]:
        return Refused, (self.problems,), vars(self)


INCURABLE = (ConfigError, WeightsError)  # no restart would help


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the closest known name, or nothing."""
    by_lower = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name.lower(), list(by_lower), n=1, cutoff=cutoff)
    return f" Did you mean {by_lower[matches[0]]!r}?" if matches else ""
