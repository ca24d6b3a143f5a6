"""The spaces that a Godot game declares, and the conversion of its observations."""

import binascii
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.errors import ConfigError

Declared = Mapping[str, Mapping[str, Any]]  # one agent's space: by key, its `size` and its kind
Reader = Callable[[Any], object]
MOST_VALUES = 2**26  # in one entry: a camera of 4096 x 4096
LONGEST_NUMBER = 64  # characters of JSON, with room to spare


def observation_space(declared: Declared) -> spaces.Dict:
    """An agent's observation space. A camera, whose key has `2d` in it, is `[height, width, channels]`."""
    entries: list[tuple[str, spaces.Space]] = []
    for key, entry in declared.items():
        kind, shape = entry["space"], [int(size) for size in np.ravel(entry.get("size", ()))]
        if kind not in ("box", "discrete") or not 0 < math.prod(shape) <= MOST_VALUES:
            raise ConfigError(
                f"The game declares the observation {key!r} as {dict(entry)}. marl takes a `box` or a "
                f"`discrete` of 1 to {MOST_VALUES:,} values. Give a list of varying length as a padded box."
            )
        if kind == "discrete":
            entries.append((key, spaces.Discrete(math.prod(shape))))
        elif "2d" in key and len(shape) == 3:
            channels, height, width = shape  # the plugin declares this order, and sends the other
            entries.append((key, spaces.Box(0, 255, (height, width, channels), np.uint8)))
        else:
            entries.append((key, spaces.Box(-np.inf, np.inf, shape)))
    return spaces.Dict(entries)


def action_space(declared: Declared) -> spaces.Dict:
    """An agent's action space, with its keys in the game's order."""
    entries: list[tuple[str, spaces.Space]] = []
    for key, entry in declared.items():
        kind, size = entry["action_type"], int(entry["size"])
        if kind not in ("discrete", "continuous") or not 0 < size <= MOST_VALUES:
            raise ConfigError(
                f"The game declares the action {key!r} as {dict(entry)}. It must be `discrete` or "
                "`continuous`, with a positive size."
            )
        entries.append((key, spaces.Discrete(size) if kind == "discrete" else spaces.Box(-1, 1, (size,))))
    return spaces.Dict(entries)


def no_action(space: spaces.Dict) -> dict[str, object]:
    """The action of an agent that nobody plays: all zeros."""
    return {key: [0.0] * each.shape[0] if each.shape else 0 for key, each in space.items()}


def readers(space: spaces.Dict) -> list[tuple[str, Reader]]:
    """By key: a function from the game's JSON to a value of that entry's space."""

    def reader(entry: spaces.Space) -> Reader:
        if isinstance(entry, spaces.Discrete):
            return np.asarray
        return partial(_image if entry.dtype == np.uint8 else _floats, entry.shape or ())

    return [(key, reader(entry)) for key, entry in space.items()]


def longest_text(space: spaces.Dict) -> int:
    """The most characters of JSON that an observation can take."""
    return sum(
        math.prod(each.shape[:2]) * 8 if each.dtype == np.uint8 else math.prod(each.shape) * LONGEST_NUMBER
        for each in space.values()
        if each.shape
    )


def _floats(shape: tuple[int, ...], values: Any) -> np.ndarray:
    return np.array(values, np.float32).reshape(shape)


def _image(shape: tuple[int, ...], text: str) -> np.ndarray:
    """Decodes a camera's hexadecimal text. OpenGL adds an alpha byte to each pixel, and Vulkan does not."""
    (height, width, channels), data = shape, binascii.a2b_hex(text)
    depth, rest = divmod(len(data), height * width)
    if rest or not channels <= depth <= 4:
        raise ValueError(f"{len(data):,} bytes are not {width}x{height} pixels of {channels} to 4 bytes")
    return np.frombuffer(data, np.uint8).reshape(height, width, depth)[..., :channels]
