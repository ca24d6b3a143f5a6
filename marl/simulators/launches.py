"""What a client that is given only a port may know of the simulator that this process started on it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Launch:
    """How far a simulator's start has come. Its port opens before its level has loaded."""

    start_timeout_s: float
    ended: Callable[[], bool]
    greeted: bool = False
    answered: bool = False


launches: dict[int, Launch] = {}  # by port
