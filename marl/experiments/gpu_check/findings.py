"""What the checks are given, and how they end early."""

from pathlib import Path
from typing import NamedTuple


class Machine(NamedTuple):
    """The machine that is being checked."""

    device: str  # "cpu" in a rehearsal
    folder: Path  # for scratch files

    @property
    def is_real(self) -> bool:
        """Whether there is a GPU."""
        return self.device != "cpu"

    @property
    def simulated_gpus(self) -> int:
        """The `simulated_gpus` setting that the checks use."""
        return int(not self.is_real)


class Failed(Exception):
    """A check found something wrong."""


class Skipped(Exception):
    """A check cannot run here."""


def require(condition: object, problem: str) -> None:
    """Fails the check unless the condition holds."""
    if not condition:
        raise Failed(problem)
