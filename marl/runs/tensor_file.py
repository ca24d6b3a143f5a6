"""Writing a safetensors file piece by piece. The library itself needs every array whole."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Streamed(NamedTuple):
    """An array that is read once, in pieces along its first axis."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: Iterable[np.ndarray]


def write_tensors(file: Path, arrays: Mapping[str, np.ndarray | Streamed]) -> int:
    """Writes the file, and returns its CRC-32."""
    names = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)  # which keeps each one aligned
    header, stop = {}, 0
    for name in names:
        shape, dtype = arrays[name].shape, arrays[name].dtype
        start, stop = stop, stop + math.prod(shape) * dtype.itemsize
        kind = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, stop]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    text = len(text).to_bytes(8, "little") + text
    with file.open("wb") as stream:
        stream.write(text)
        checksum = zlib.crc32(text)
        for array in (arrays[name] for name in names):
            for piece in array.pieces if isinstance(array, Streamed) else [array]:
                content = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
                stream.write(content)
                checksum = zlib.crc32(content, checksum)
    return checksum
