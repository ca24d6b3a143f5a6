"""Extracts metrics from the numbers in an env's infos."""

import logging
import math
from collections.abc import Hashable, Iterator, Mapping
from numbers import Real

from marl.envs.adapters.results import TIME_LIMIT, ByAgent
from marl.envs.specs.spaces import MASK_KEYS

logger = logging.getLogger("marl")
MOST_NAMES = 200  # an env that puts ids into its keys would add names without limit
NOT_METRICS = (TIME_LIMIT, *MASK_KEYS, "targets")


class MetricReader:
    """Reads `info["metrics"]`, and up to MOST_NAMES names at an info's top level."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._warned = False

    def read(self, infos: ByAgent) -> dict[str, float]:
        """Averages each number over the agents that report it. A boolean is true if it is for any agent."""
        given: dict[str, list[float]] = {}
        for info in filter(None, infos.values()):
            numbers = {name: value for name, value in _numbers(info) if self._admits(name)}
            if isinstance(info.get("metrics"), Mapping):
                numbers.update((name, float(value)) for name, value in _numbers(info["metrics"]))
            for name, value in numbers.items():
                given.setdefault(name, []).append(value)
        return {
            name: any(values) if bool in map(type, values) else sum(values) / len(values)
            for name, values in given.items()
        }

    def _admits(self, name: str) -> bool:
        if len(self._names) < MOST_NAMES and name not in NOT_METRICS:
            self._names.add(name)
        elif name not in self._names and name not in NOT_METRICS and not self._warned:
            self._warned = True
            logger.warning(
                f"The env's infos have more than {MOST_NAMES} numeric keys, so {name!r} and later ones "
                'are not reported. Those in info["metrics"] always are.'
            )
        return name in self._names


def _numbers(info: Mapping[Hashable, object]) -> Iterator[tuple[str, float]]:
    for name, value in info.items():
        if hasattr(value, "item") and getattr(value, "shape", None) in ((), (1,)):  # NumPy's and torch's
            value = value.item()
        if isinstance(value, float | int | Real) and math.isfinite(value):
            yield str(name), value if type(value) is bool else float(value)
