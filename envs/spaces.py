"""How Gymnasium spaces map to flat arrays. Layouts are plain data, so that checkpoints can hold them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.errors import ConfigError

Layout = dict[str, Any]  # {"shape": [...]}, {"sizes": [...], "starts": [...]} or {"entries": [[key, layout]]}
Writer = Callable[[Any, np.ndarray], None]
MASK_KEY = "action_mask"


def layout_of(space: spaces.Space) -> Layout:
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return {"shape": list(space.shape)}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return {"sizes": np.ravel(sizes).tolist(), "starts": np.ravel(space.start).tolist()}
    if isinstance(space, spaces.Dict):
        hidden = (MASK_KEY, "state" if carries_state(space) else MASK_KEY)
        return {"entries": [[key, layout_of(inner)] for key, inner in space.items() if key not in hidden]}
    if isinstance(space, spaces.Tuple):
        return {"entries": [[index, layout_of(inner)] for index, inner in enumerate(space)]}
    raise ConfigError(
        f"Cannot observe the space {space!r}. Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, "
        "or a Dict or Tuple of those."
    )


def carries_state(space: spaces.Space) -> bool:
    """Envs written for RLlib's former QMIX put the global state beside each agent's `obs`."""
    return isinstance(space, spaces.Dict) and {"obs", "state"} <= set(space.keys())


def size_of(layout: Layout) -> int:
    if "entries" in layout:
        return sum(size_of(inner) for _, inner in layout["entries"])
    return sum(layout["sizes"]) if "sizes" in layout else math.prod(layout["shape"])


def writer_of(layout: Layout, offset: int = 0) -> Writer:
    """A function that flattens a value into a zeroed row. Discrete values become one-hot."""
    size = size_of(layout)
    if "shape" in layout:
        span, shape = slice(offset, offset + size), (size,)

        def write_box(value: Any, row: np.ndarray) -> None:
            if type(value) is not np.ndarray or value.shape != shape:
                value = _plain(value).reshape(-1)
                if value.size != size:
                    raise ValueError(f"it has {value.size} values, but its space has shape {layout['shape']}")
            row[span] = value

        return write_box

    if "sizes" in layout:
        ranges = list(zip(layout["starts"], layout["sizes"], strict=True))

        def write_one_hot(value: Any, row: np.ndarray) -> None:
            position = offset
            for choice, (start, count) in zip(_plain(value).reshape(-1).tolist(), ranges, strict=True):
                if not start <= choice < start + count:
                    raise ValueError(f"{choice} is outside its space, {start} to {start + count - 1}")
                row[position + int(choice) - start] = 1
                position += count

        return write_one_hot

    writers = []
    for key, inner in layout["entries"]:
        writers.append((key, writer_of(inner, offset)))
        offset += size_of(inner)

    def write_entries(value: Any, row: np.ndarray) -> None:
        for key, write in writers:
            write(value[key], row)

    return write_entries


def find_mask(observation: Any, info: Any) -> Any:
    """An agent's action mask, from its observation or else its info; None if it has none."""
    if isinstance(observation, dict) and MASK_KEY in observation:
        return observation[MASK_KEY]
    return info.get(MASK_KEY) if isinstance(info, dict) else None


def _plain(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


@dataclass(frozen=True)
class Actions:
    """An action space. Inside marl an action is a row: choices counted from 0, or values in [-1, 1]."""

    shape: list[int]
    dtype: str
    low: list[float | None]  # None where a Box is unbounded
    high: list[float | None]  # for choices, the last one

    @classmethod
    def of(cls, space: spaces.Space) -> "Actions":
        low: Any
        high: Any
        if isinstance(space, spaces.Discrete):
            low, high = int(space.start), int(space.start) + int(space.n) - 1
        elif isinstance(space, spaces.MultiDiscrete):
            low, high = space.start, space.start + space.nvec - 1
        elif isinstance(space, spaces.MultiBinary):
            low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype or float, np.floating):
            low, high = space.low, space.high
        else:
            raise ConfigError(
                f"Cannot act in the space {space!r}. Use Gymnasium's Discrete, MultiDiscrete, MultiBinary "
                "or a Box of floats."
            )
        # Some envs write float32's largest value for "no bound".
        low, high = ([x if abs(x) < 1e30 else None for x in np.ravel(side).tolist()] for side in (low, high))
        return cls(list(space.shape or ()), str(space.dtype), low, high)

    @property
    def continuous(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_discrete(self) -> bool:
        """Whether the space is a plain Discrete."""
        return not self.continuous and not self.shape

    @property
    def width(self) -> int:
        return len(self.low)

    @property
    def choices(self) -> list[int]:
        low, high = self._bounds()
        return [] if self.continuous else (high - low + 1).astype(int).tolist()

    def decoder(self) -> Callable[[np.ndarray], Any]:
        """A function from rows `[..., width or more]` to the env's actions `[..., *shape]`."""
        (low, high), width, shape, dtype = self._bounds(), self.width, tuple(self.shape), self.dtype
        bounded = np.isfinite(low) & np.isfinite(high) & self.continuous
        scale = np.where(bounded, (high - low) / 2, 1)
        centre = np.where(bounded, low + scale, 0) if self.continuous else low

        def decode(rows: np.ndarray) -> np.ndarray:
            values = (centre + scale * rows[..., :width]).clip(low, high)
            return values.astype(dtype).reshape(rows.shape[:-1] + shape)

        return decode

    def single_decoder(self) -> Callable[[list[Any]], Any]:
        """A function from one row, as a list, to one agent's action."""
        if self.is_discrete:
            start = int(self._bounds()[0][0])
            return lambda row: int(row[0]) + start
        decode = self.decoder()
        return lambda row: decode(np.array(row))

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low = np.array([-np.inf if x is None else x for x in self.low], float)
        return low, np.array([np.inf if x is None else x for x in self.high], float)
