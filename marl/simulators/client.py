"""An UnrealCV client that keeps its deadlines and never hands out another request's reply."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from marl.errors import UnrealCVError, UnrealCVRefusal, UnrealCVTimeout
from marl.simulators.protocol import FrameReader, frame

ID_LIMIT = 10**8  # old servers allow 8 digits
BATCH_LIMIT = 31  # a server takes 32 requests a tick, and `vbatch` is one
BINARY_FORMATS = (" png", " bmp", " npy")
UNIX_SOCKET = "/tmp/unrealcv_{port}.socket"


class UnrealCVClient:
    """One connection. Replies are `str`, or `bytes` for images; an `error` reply raises UnrealCVError."""

    def __init__(self, port: int, host: str = "127.0.0.1", timeout_s: float = 30.0) -> None:
        self.timeout_s = timeout_s
        self._peer = f"{host}:{port}"
        self._next_id = 0
        self._unanswered: set[int] = set()
        with self._explaining("connecting"):
            self._socket = _connect(host, port, timeout_s)
        try:
            self._reader = FrameReader(self._socket)
            with self._explaining("waiting for its greeting (it takes one client at a time)"):
                greeting = bytes(self._reader.read(time.monotonic() + timeout_s))
            if not greeting.startswith(b"connected"):
                raise UnrealCVError(f"The server at {self._peer} greeted us with {greeting[:80]!r}.")
        except BaseException:
            self.close()
            raise

    def request(self, command: str) -> Any:
        return self._receive(self._send([command]), [command])[0]

    def request_batch(self, commands: Sequence[str]) -> list[Any]:
        """The replies in order, for one round trip. Up to 31 commands run in one tick."""
        return self.submit_batch(commands)()

    def submit_batch(self, commands: Sequence[str]) -> Callable[[], list[Any]]:
        """Sends a batch and returns a function that waits for its replies.

        Submit to several simulators before waiting for any, and they work at the same time.
        """
        if isinstance(commands, str):
            raise TypeError("A batch is a list of commands; use request() for one.")
        now, later = list(commands[:BATCH_LIMIT]), list(commands[BATCH_LIMIT:])
        if not now:
            return list
        # The reply to `vbatch` is passed over: a server too old to know it still runs the commands.
        ids = self._send([f"vbatch {len(now)}", *now])[1:]

        def replies() -> list[Any]:
            received = self._receive(ids, now)
            for start in range(0, len(later), BATCH_LIMIT):
                received += self.request_batch(later[start : start + BATCH_LIMIT])
            return received

        return replies

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, commands: list[str]) -> list[int]:
        ids = [(self._next_id + offset) % ID_LIMIT for offset in range(len(commands))]
        self._next_id = (ids[-1] + 1) % ID_LIMIT
        self._unanswered.update(ids)
        frames = [frame(f"{id}:{command}".encode()) for id, command in zip(ids, commands, strict=True)]
        with self._explaining(f"sending {commands[-1]!r}"):
            try:
                self._socket.settimeout(self.timeout_s)
                self._socket.sendall(b"".join(frames))
            except OSError:
                self.close()  # half a frame may have gone out
                raise
        return ids

    def _receive(self, ids: list[int], commands: list[str]) -> list[Any]:
        deadline = time.monotonic() + self.timeout_s
        wanted = dict(zip(ids, commands, strict=True))
        bodies: dict[int, bytes] = {}
        more = f" and {len(commands) - 1} more" if len(commands) > 1 else ""
        with self._explaining(f"waiting for the reply to {commands[0]!r}{more}"):
            while len(bodies) < len(wanted):
                payload = self._reader.read(deadline)
                digits, colon, _ = bytes(payload[:12]).partition(b":")
                if not (colon and digits.isdigit() and int(digits) in self._unanswered):
                    raise UnrealCVError(
                        f"The server at {self._peer} sent a reply with an id that no request has: "
                        f"{bytes(payload[:40])!r}, while id {ids[len(bodies)]} was due."
                    )
                id = int(digits)
                self._unanswered.remove(id)
                if id in wanted:  # else it is late, and its request has already failed
                    bodies[id] = bytes(payload[len(digits) + 1 :])
        return [self._decode(command, bodies[id]) for id, command in wanted.items()]

    def _decode(self, command: str, body: bytes) -> str | bytes:
        if body == b"error" or body.startswith((b"error ", b"error:")):
            raise UnrealCVRefusal(f"{command!r} failed at {self._peer}: {body.decode(errors='replace')}")
        if command.endswith(BINARY_FORMATS):
            return body
        try:
            return body.decode()
        except UnicodeDecodeError:
            return body

    @contextmanager
    def _explaining(self, activity: str) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise UnrealCVTimeout(
                f"The UnrealCV server at {self._peer} timed out after {self.timeout_s:g} s, {activity}."
            ) from None
        except OSError as error:
            raise UnrealCVError(f"Lost the UnrealCV server at {self._peer}, {activity}: {error}.") from None


def _connect(host: str, port: int, timeout_s: float) -> socket.socket:
    """On Linux, a server leaves TCP for a Unix socket once its first client has gone."""
    try:
        connection = socket.create_connection((host, port), timeout_s)
    except ConnectionRefusedError:
        path = UNIX_SOCKET.format(port=port)
        if host not in ("127.0.0.1", "localhost", "::1") or not os.path.exists(path):
            raise
        with socket.socket(socket.AF_UNIX) as local:
            local.settimeout(timeout_s)
            local.connect(path)
            return local.dup()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
