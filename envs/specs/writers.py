"""Flattening an env's values into rows, by their layouts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from marl.envs.specs.spaces import Layout, bytes_of, plain_array, size_of
from marl.errors import ConfigError

Writer = Callable[[Any, np.ndarray, np.ndarray], None]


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

    if "row" in layout:
        return _sequence_writer(layout, offset)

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


def _sequence_writer(layout: Layout, offset: int) -> Writer:
    (most, width), write_item = layout["shape"], writer_of(layout["row"])

    def write_sequence(value: Any, row: np.ndarray, pixels: np.ndarray) -> None:
        items = _unstacked(layout["row"], value) if layout["stacked"] else value
        if len(items) > most:
            raise ConfigError(
                f"An observed Sequence has {len(items)} rows, but max_observed_rows is {most}. Raise it."
            )
        for item, own in zip(items, row[offset : offset + most * width].reshape(most, width), strict=False):
            write_item(item, own, pixels)
            own[-1] = 1

    return write_sequence


def _unstacked(layout: Layout, value: Any) -> list[Any]:
    """The items of a Sequence that holds each of its parts as one array."""
    if "entries" not in layout:
        return list(value)
    parts = {key: _unstacked(inner, value[key]) for key, inner in layout["entries"]}
    return [dict(zip(parts, item, strict=True)) for item in zip(*parts.values(), strict=True)]
