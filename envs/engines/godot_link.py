"""The wire of Godot RL Agents: each message is a four-byte little-endian length, and then JSON."""

import json
import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json  # five times as fast as `json` on numbers, and more so on images

from marl.errors import EnvError

VERSION = {"major_version": "0", "minor_version": "7"}
LONGEST_DESCRIPTION = 2**24  # bytes
NOT_FINITE = re.compile(rb"(?<=[\[,:])(-?)(nan|inf)(?=[\],}])")  # as Godot before 4.5 writes them


class GodotLink:
    """One connection to a game. `status` gives a sentence on the game's process, for errors."""

    def __init__(self, connection: socket.socket, status: Callable[[], str]) -> None:
        self._connection, self._reader, self._status = connection, connection.makefile("rb"), status
        self.longest = LONGEST_DESCRIPTION  # a longer message is refused unread

    def greet(self, timeout_s: float) -> dict[str, Any]:
        """Shakes hands, and returns the game's description of its agents."""
        self._connection.settimeout(timeout_s)
        self._send({"type": "handshake", **VERSION})
        about = self.ask({"type": "env_info"}, "env_info")
        self._connection.settimeout(None)  # from here on, step_timeout_s applies
        return about

    def ask(self, message: Mapping[str, object], expected: str) -> dict[str, Any]:
        """Sends a message, and returns the reply, which must be of the `expected` type."""
        self._send(message)
        length = int.from_bytes(self._read(4), "little")
        if length > self.longest:
            raise self.error(
                f"announced a message of {length:,} bytes, but its {expected} needs at most {self.longest:,}"
            )
        reply = _parsed(text := self._read(length))
        if not isinstance(reply, dict) or reply.get("type") != expected:
            raise self.error(f"sent {text[:100]!r}, which is not the JSON of a message of type {expected!r}")
        return reply

    def error(self, what: str) -> EnvError:
        """An error for a game that breaks the protocol."""
        return EnvError(
            f"The game {what}. Check its AIController scripts, and that it has the stock Sync node of Godot "
            f"RL Agents.\n{self._status()}"
        )

    def close(self) -> None:
        """Tells the game to quit, and closes the connection. Safe to call again."""
        with suppress(EnvError, OSError):
            self._connection.settimeout(0.1)
            self._connection.sendall(_framed({"type": "close"}))
            self._connection.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
        self._reader.close()
        self._connection.close()

    def _send(self, message: Mapping[str, object]) -> None:
        try:
            self._connection.sendall(_framed(message))
        except ConnectionError:
            raise self._lost() from None

    def _read(self, count: int) -> bytes:
        try:
            data = self._reader.read(count)
        except ConnectionError:
            data = b""
        except TimeoutError:
            raise self.error("connected, but did not describe its agents within start_timeout_s") from None
        if len(data) < count:
            raise self._lost()
        return data

    def _lost(self) -> EnvError:
        return EnvError(f"The game has closed its connection.\n{self._status()}")


def _framed(message: Mapping[str, object]) -> bytes:
    text = json.dumps(message, separators=(",", ":"), default=lambda array: array.tolist()).encode()
    return len(text).to_bytes(4, "little") + text


def _parsed(text: bytes) -> object:
    """The value of some JSON, or None. A NaN is let through, so that it costs only its arena's episode."""
    with suppress(ValueError):
        return from_json(text)
    with suppress(ValueError):
        return from_json(NOT_FINITE.sub(lambda m: b"NaN" if m[2] == b"nan" else m[1] + b"Infinity", text))
    return None
