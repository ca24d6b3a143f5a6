"""Messages between two processes, whose versions of Python and NumPy may differ."""

from __future__ import annotations

import builtins
import io
import os
import pickle
import traceback
from multiprocessing.connection import Connection
from typing import Any, Callable

import numpy as np

SHARED_BYTES = 2**14  # arrays from this size on go through shared memory


class Channel:
    """A socket, and a file in shared memory for large arrays. The two ends must take turns to send.

    `pack` gives a tuple for each value that is neither plain nor NumPy's, or None to pickle it as it is.
    `unpack` takes the items of such a tuple.
    """

    def __init__(
        self, socket: int, memory: int, pack: Callable[[Any], Any], unpack: Callable[..., Any]
    ) -> None:
        self.connection, self._memory = Connection(socket), memory
        self._pack, self._unpack, self._used = pack, unpack, 0

    def send(self, message: object) -> None:
        """Sends the whole message, or raises and sends nothing."""
        buffer, self._used = io.BytesIO(), 0
        _Pickler(buffer, self).dump(message)
        self.connection.send_bytes(buffer.getbuffer())

    def receive(self) -> Any:
        """The next message. Raises EOFError if the other end has gone."""
        return _Unpickler(io.BytesIO(self.connection.recv_bytes()), self).load()

    def close(self) -> None:
        """Closes this end."""
        if not self.connection.closed:
            self.connection.close()
            os.close(self._memory)

    def packed(self, value: Any) -> Any:
        """The form in which a value is sent. Arrays go as bytes: NumPy 1 cannot read NumPy 2's pickles."""
        if isinstance(value, np.ndarray) and not value.dtype.names:
            if value.dtype.hasobject:
                return "objects", value.shape, list(value.flat)
            if value.nbytes < SHARED_BYTES:
                return "array", value.dtype.str, value.shape, value.tobytes()
            start, self._used = self._used, self._used + value.nbytes
            os.pwrite(self._memory, np.ascontiguousarray(value).data, start)
            return "shared", value.dtype.str, value.shape, start
        if isinstance(value, (np.number, np.bool_)):
            return "scalar", value.dtype.str, value.tobytes()
        if isinstance(value, np.dtype):
            return "dtype", value.str
        return self._pack(value)

    def unpacked(self, kind: str, *parts: Any) -> Any:
        """Rebuilds a value from the form that `packed` gave it."""
        if kind == "array":
            return np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()
        if kind == "scalar":
            return np.frombuffer(parts[1], parts[0])[0]
        if kind == "shared":
            array = np.empty(parts[1], parts[0])
            os.preadv(self._memory, [array.data], parts[2])
            return array
        if kind == "objects":
            return np.fromiter(parts[1], object).reshape(parts[0]) if parts[1] else np.empty(parts[0], object)
        return np.dtype(parts[0]) if kind == "dtype" else self._unpack(kind, *parts)


class _Pickler(pickle.Pickler):
    """A pickler that lets a channel pack each value that is not a plain built-in one."""

    def __init__(self, file: io.BytesIO, channel: Channel) -> None:
        super().__init__(file, 4)
        self._channel = channel

    def reducer_override(self, value: object) -> Any:
        """How to rebuild a value. Pickle does not ask about numbers, text and plain containers."""
        is_plain = value is _unpack or value is complex or type(value) is complex
        packed = None if is_plain else self._channel.packed(value)
        return NotImplemented if packed is None else (_unpack, packed)


class _Unpickler(pickle.Unpickler):
    """An unpickler that lets a channel unpack those values."""

    def __init__(self, file: io.BytesIO, channel: Channel) -> None:
        super().__init__(file)
        self._channel = channel

    def find_class(self, module: str, name: str) -> Any:
        """A global by name. This module has another name in another interpreter."""
        is_ours = name == _unpack.__name__ and module.endswith("hosting.channel")
        return self._channel.unpacked if is_ours else super().find_class(module, name)


def _unpack() -> None:
    """A placeholder in messages, which the receiving channel replaces by its `unpacked`."""


def described(error: BaseException) -> dict[str, Any]:
    """An exception as plain data, since the other process may lack its class."""
    kinds = type(error).__mro__
    return {
        "kind": kinds[0].__name__,
        "base": next(kind.__name__ for kind in kinds if getattr(builtins, kind.__name__, None) is kind),
        "text": str(error),
        "notes": list(getattr(error, "__notes__", [])),
        "attribute": getattr(error, "name", None) if isinstance(error, AttributeError) else None,
        "traceback": "".join(traceback.format_exception(type(error), error, error.__traceback__)),
    }
