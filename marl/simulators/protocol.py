"""UnrealCV's framing: a magic number, a length and the payload, little-endian."""

import socket
import struct
import time

from marl.errors import UnrealCVError

MAGIC = 0x9E2B83C1
HEADER = struct.Struct("<II")
MAX_PAYLOAD = 1 << 29  # an 8K float image fits


def frame(*parts: bytes | memoryview) -> bytes:
    """One frame, with `parts` as its payload."""
    return b"".join([HEADER.pack(MAGIC, sum(map(len, parts))), *parts])


class FrameReader:
    """Reads payloads from a socket. After a timeout, the next read continues where this one stopped."""

    def __init__(self, connection: socket.socket, max_payload: int = MAX_PAYLOAD) -> None:
        self._connection = connection
        self._max_payload = max_payload
        self._buffer = bytearray(1 << 19)
        self._start = self._end = 0

    @property
    def has_frame(self) -> bool:
        """Whether `read` would return without waiting."""
        held = self._end - self._start
        return held >= HEADER.size and held >= HEADER.size + self._payload_size()

    def read(self, deadline: float | None = None) -> memoryview:
        """The next payload, valid until the next read. Raises TimeoutError or ConnectionError."""
        self._fill(HEADER.size, deadline)
        size = HEADER.size + self._payload_size()
        self._fill(size, deadline)
        start, self._start = self._start, self._start + size
        return memoryview(self._buffer)[start + HEADER.size : self._start]

    def _payload_size(self) -> int:
        magic, size = HEADER.unpack_from(self._buffer, self._start)
        if magic != MAGIC:
            raise UnrealCVError(f"The peer does not speak UnrealCV: a frame starts with {magic:#010x}.")
        if size > self._max_payload:
            raise UnrealCVError(f"A frame claims {size} bytes; the limit is {self._max_payload}.")
        return size

    def _fill(self, size: int, deadline: float | None) -> None:
        held = self._end - self._start
        if held >= size:
            return
        if not held or self._start + size > len(self._buffer):
            rest = self._buffer[self._start : self._end]
            if size > len(self._buffer):
                self._buffer = bytearray(size)
            self._buffer[:held] = rest
            self._start, self._end = 0, held
        while self._end - self._start < size:
            if deadline is not None:
                # Never zero, which would mean non-blocking. Past the deadline, buffered data is still read.
                self._connection.settimeout(max(deadline - time.monotonic(), 1e-4))
            count = self._connection.recv_into(memoryview(self._buffer)[self._end :])
            if not count:
                raise ConnectionError("the peer closed the connection")
            self._end += count
            if deadline is not None and self._end - self._start < size and time.monotonic() > deadline + 1:
                raise TimeoutError  # a peer that trickles bytes
