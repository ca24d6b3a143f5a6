"""A learner's copy of `input`: one group's rows in a temporary file, from which it draws windows."""

import os
import tempfile
from pathlib import Path
from typing import cast

import numpy as np

from marl.errors import MarlError
from marl.sampling.batch import Batch, columns

KEPT = (
    *("obs", "pixels", "state", "state_pixels", "present", "action_mask", "action", "reward"),
    *("terminated", "acted", "fresh", "waited", "targets"),
)


class RecordedRows:
    """Rows of one size in a file with no name, which goes with its process.

    Windows are read on demand, so every row is as likely as any other, and memory does not grow with them.
    """

    def __init__(self, folder: Path, memory_size: int) -> None:
        self._folder = folder if folder.is_dir() else Path(tempfile.gettempdir())  # on another node
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._memory_size, self._count, self._dtype = memory_size, 0, np.dtype([])

    def __len__(self) -> int:
        return self._count

    @property
    def row_bytes(self) -> int:
        """The size of one row."""
        return self._dtype.itemsize

    def add(self, stream: Batch[np.ndarray]) -> None:
        """Appends a stream's rows."""
        places = np.arange(len(stream["acted"]))
        kept = {name: column for name, column in columns(stream).items() if name in KEPT}
        kept["age"] = places - np.maximum.accumulate(places * stream["fresh"])  # steps into its episode
        if not self._count:
            self._dtype = np.dtype([(name, each.dtype, each.shape[1:]) for name, each in kept.items()])
        rows = np.zeros(len(places), self._dtype)
        for name, column in kept.items():
            rows[name] = column
        try:
            self._file.write(rows.view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise MarlError(
                f"`input` cannot be unpacked in {self._folder}: {error.strerror}. It needs "
                f"{rows.itemsize:,} bytes a step. Free some space there, and resume."
            ) from None
        self._count += len(rows)

    def sample(self, count: int, length: int, rng: np.random.Generator, stride: int) -> Batch[np.ndarray]:
        """`count` windows of `length` rows.

        A recording holds no GRU state, so a window starts from zeros. For a GRU it therefore starts with its
        episode, or a multiple of `stride` steps into it.
        """
        starts = rng.integers(self._count, size=count)
        if self._memory_size:
            starts -= self._read(starts, 1)["age"][:, 0] % stride
        found = self._read(starts, length)
        rows = {name: found[name].copy() for name in KEPT if name in (self._dtype.names or ())}
        rows["memory"] = np.zeros((*rows["present"].shape, self._memory_size), np.float32)
        return cast("Batch[np.ndarray]", rows)

    def close(self) -> None:
        """Frees the file."""
        self._file.close()

    def _read(self, starts: np.ndarray, length: int) -> np.ndarray:
        size, handle, parts = self._dtype.itemsize, self._file.fileno(), []
        for start in starts.tolist():
            missing = length
            while missing:  # the last episode is followed by the first
                rows = min(missing, self._count - start)
                parts.append(os.pread(handle, rows * size, start * size))
                start, missing = 0, missing - rows
        return np.frombuffer(b"".join(parts), self._dtype).reshape(len(starts), length)
