"""How observation spaces map to flat arrays. Layouts are plain data, so that checkpoints can hold them."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.errors import ConfigError

# {"shape": [...]}, {"image": [...]}, {"sizes": [...], "starts": [...]} or {"entries": [[key, layout]]}
Layout = dict[str, Any]
Writer = Callable[[Any, np.ndarray, np.ndarray], None]
NOTHING: Layout = {"entries": []}
MASK_KEY = "action_mask"
SMALLEST_IMAGE = 4


def layout_of(space: spaces.Space) -> Layout:
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        image = space.dtype == np.uint8 and is_image_shape(space.shape)
        return {"image" if image else "shape": list(space.shape)}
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


def space_like(value: Any) -> spaces.Space:
    """For a state that has no declared space."""
    if isinstance(value, dict):
        return spaces.Dict({key: space_like(item) for key, item in value.items()})
    if isinstance(value, tuple):
        return spaces.Tuple(map(space_like, value))
    array = plain_array(value)
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape)


def carries_state(space: spaces.Space) -> bool:
    """Envs written for RLlib's former QMIX put the global state beside each agent's `obs`."""
    return isinstance(space, spaces.Dict) and {"obs", "state"} <= set(space.keys())


def image_axes(shape: Sequence[int]) -> tuple[int, int]:
    """Which axes are the height and the width. The others are channels, or a stack of frames."""
    count = len(shape)
    channels_last = count > 2 and shape[-3] >= min(shape[-2:])
    return (count - 3, count - 2) if channels_last else (count - 2, count - 1)


def is_image_shape(shape: Sequence[int]) -> bool:
    return 2 <= len(shape) <= 4 and min(shape[axis] for axis in image_axes(shape)) >= SMALLEST_IMAGE


def size_of(layout: Layout) -> int:
    """The numbers that it takes in a row of floats. Images go to a row of bytes instead."""
    if "entries" in layout:
        return sum(size_of(inner) for _, inner in layout["entries"])
    return math.prod(layout["shape"]) if "shape" in layout else sum(layout.get("sizes", []))


def resized(layout: Layout, value: Any = None) -> Layout:
    """With as many rows in each set, a Box of two axes, as `value` has; without one, with none."""
    if "entries" in layout:
        entries = layout["entries"]
        return {
            "entries": [
                [key, resized(inner, None if value is None else value[key])] for key, inner in entries
            ]
        }
    if len(layout.get("shape", ())) == 2:
        return {"shape": [0 if value is None else len(value), layout["shape"][1]]}
    return layout


def images_of(layout: Layout) -> list[tuple[int, ...]]:
    if "entries" in layout:
        return [shape for _, inner in layout["entries"] for shape in images_of(inner)]
    return [tuple(layout["image"])] if "image" in layout else []


def bytes_of(layout: Layout) -> int:
    return sum(map(math.prod, images_of(layout)))


def writer_of(layout: Layout, offset: int = 0, byte_offset: int = 0) -> Writer:
    """A function that flattens a value into zeroed rows of floats and bytes. Discrete values turn one-hot."""
    size = size_of(layout)
    if "image" in layout:
        place, wanted = slice(byte_offset, byte_offset + bytes_of(layout)), tuple(layout["image"])

        def write_image(value: Any, row: np.ndarray, pixels: np.ndarray) -> None:
            value = plain_array(value)
            if value.shape != wanted or value.dtype.kind == "f":  # a cast would turn 0.9 into 0
                raise ValueError(f"it is {value.dtype} {value.shape}, but its space is uint8 {wanted}")
            pixels[place].reshape(wanted)[...] = value

        return write_image

    if "shape" in layout:
        span, shape = slice(offset, offset + size), (size,)

        def write_box(value: Any, row: np.ndarray, pixels: np.ndarray) -> None:
            if type(value) is not np.ndarray or value.shape != shape:
                value = plain_array(value).reshape(-1)
                if value.size != size:
                    raise ValueError(f"it has {value.size} values, but its space has shape {layout['shape']}")
            row[span] = value

        return write_box

    if "sizes" in layout:
        ranges = list(zip(layout["starts"], layout["sizes"], strict=True))

        def write_one_hot(value: Any, row: np.ndarray, pixels: np.ndarray) -> None:
            position = offset
            for choice, (start, count) in zip(plain_array(value).reshape(-1).tolist(), ranges, strict=True):
                if not start <= choice < start + count:
                    raise ValueError(f"{choice} is outside its space, {start} to {start + count - 1}")
                row[position + int(choice) - start] = 1
                position += count

        return write_one_hot

    writers = []
    for key, inner in layout["entries"]:
        writers.append((key, writer_of(inner, offset, byte_offset)))
        offset, byte_offset = offset + size_of(inner), byte_offset + bytes_of(inner)

    def write_entries(value: Any, row: np.ndarray, pixels: np.ndarray) -> None:
        for key, write in writers:
            write(value[key], row, pixels)

    return write_entries


def sample_of(value: Any, name: str) -> dict[str, np.ndarray]:
    """Any value as named arrays that NumPy can save without a pickle."""
    if isinstance(value, dict):
        return {k: a for key, item in value.items() for k, a in sample_of(item, f"{name}.{key}").items()}
    with suppress(ValueError, TypeError, RuntimeError):
        if (array := np.array(plain_array(value))).dtype.kind in "biuf":
            return {name: array}
    return {name: np.array(repr(value)[:10_000])}


def find_mask(observation: Any, info: Any) -> Any:
    """An agent's action mask, from its observation or else its info; None if it has none."""
    if isinstance(observation, dict) and MASK_KEY in observation:
        return observation[MASK_KEY]
    return info.get(MASK_KEY) if isinstance(info, dict) else None


def plain_array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
