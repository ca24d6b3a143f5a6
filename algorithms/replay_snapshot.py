"""A replay's column as it was at one moment, read piece by piece while the replay goes on."""

import threading
from collections import deque

import numpy as np

PIECE_BYTES = 2**24


class ColumnSnapshot:
    """The rows of a `ring` from the time `start` to `stop`. It copies only those about to be overwritten."""

    def __init__(self, ring: np.ndarray, start: int, stop: int) -> None:
        self.shape, self.dtype = (stop - start, *ring.shape[1:]), ring.dtype
        self._ring, self._next, self._stop = ring, start, stop
        self._saved: deque[np.ndarray] = deque()
        self._lock = threading.Lock()

    def save_before(self, time: int) -> None:
        """Copies the unread rows that are older than `time`."""
        with self._lock:
            if self._next < min(time, self._stop):
                self._saved.append(self._take(time))

    def read(self) -> np.ndarray | None:
        """The next piece, oldest first, or None after the last."""
        with self._lock:
            if self._saved:
                return self._saved.popleft()
            if self._next == self._stop:
                return None
            return self._take(self._next + max(PIECE_BYTES // max(self._ring[:1].nbytes, 1), 1))

    def _take(self, time: int) -> np.ndarray:
        start, self._next = self._next, min(time, self._stop)
        return self._ring.take(np.arange(start, self._next) % len(self._ring), 0)


class PiecesSnapshot:
    """Byte strings as one array of bytes. They never change, so it needs no copy of them."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.shape, self.dtype = (sum(map(len, pieces)),), np.dtype(np.uint8)
        self._pieces = deque(pieces)

    def read(self) -> np.ndarray | None:
        """The next bytes, or None after the last."""
        content = bytearray()
        while self._pieces and len(content) < PIECE_BYTES:
            content += self._pieces.popleft()
        return np.frombuffer(content, np.uint8) if content else None
