"""An UnrealCV client that enforces timeouts, and never returns a late reply to the wrong request."""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from marl.errors import UnrealCVError, UnrealCVRefusal, UnrealCVTimeout
from marl.processes import watchdog
from marl.simulators.ports import launches
from marl.simulators.protocol import FrameReader, frame
from marl.simulators.unix_sockets import STOCK_PATH, unix_sockets

Reply = Any  # str or bytes, depending on the command
ID_LIMIT = 10**8  # old servers allow 8 digits
BATCH_LIMIT = 31  # a server handles 32 requests per tick, and `vbatch` itself is one
BINARY_FORMATS = (" png", " bmp", " npy")
LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")
MOVE_S = 10.0  # how long a server may take to switch from TCP to its Unix socket
POLL_S = 0.05


class UnrealCVClient(AbstractContextManager["UnrealCVClient"]):
    """A connection to an UnrealCV server. Use it as a context manager, or call `close`.

    Replies are `str`, or `bytes` for images. An `error` reply or a lost connection raises UnrealCVError, and
    a late reply raises UnrealCVTimeout.

    Args:
        port: The server's port, such as `Simulator.port`.
        host: The server's host.
        timeout_s: How long to wait for a reply.
        start_timeout_s: How long to wait for the greeting, and again for the first reply, since a server
            listens before its level has loaded. Defaults to that of the `Simulator` starting on this port.
    """

    def __init__(
        self,
        port: int,
        host: str = "127.0.0.1",
        timeout_s: float = 30.0,
        *,
        start_timeout_s: float | None = None,
    ) -> None:
        self.timeout_s = timeout_s
        self._peer = f"{host}:{port}"
        self._next_id = 0
        self._unanswered: set[int] = set()
        self._launch = launch = launches.get(port) if host in LOCAL_HOSTS else None
        greeting_s = self._first_reply_s = start_timeout_s
        if launch and start_timeout_s is None:
            greeting_s = None if launch.greeted else launch.start_timeout_s
            self._first_reply_s = None if launch.answered else launch.start_timeout_s
        give_up = time.monotonic() + min(timeout_s, MOVE_S)
        while True:
            try:
                self._open(host, port, greeting_s)
                break
            except UnrealCVError as error:
                # A simulator that is still running may be switching from TCP to its Unix socket.
                lost = isinstance(error.__context__, ConnectionError)
                if not (lost and launch and time.monotonic() < give_up and not launch.ended()):
                    raise
            watchdog.progress()
            time.sleep(POLL_S)
        if launch:
            launch.greeted = True

    def request(self, command: str) -> Reply:
        """Sends one command and returns its reply."""
        return self._receive(self._send([command]), [command])[0]

    def request_batch(self, commands: Sequence[str]) -> list[Reply]:
        """Sends several commands together and returns their replies in order.

        Up to 31 commands take one round trip, and run in the same tick if the server supports `vbatch`.
        """
        return self.submit_batch(commands)()

    def submit_batch(self, commands: Sequence[str]) -> Callable[[], list[Reply]]:
        """Sends a batch and returns a function that waits for its replies.

        Submit to several simulators before waiting for any, and they work at the same time.
        """
        if isinstance(commands, str):
            raise TypeError("A batch is a list of commands; use request() for one.")
        now, later = list(commands[:BATCH_LIMIT]), list(commands[BATCH_LIMIT:])
        if not now:
            return list
        # Ignore the reply to `vbatch`: a server too old to know it still runs the commands.
        ids = self._send([f"vbatch {len(now)}", *now])[1:]

        def replies() -> list[Reply]:
            received = self._receive(ids, now)
            for start in range(0, len(later), BATCH_LIMIT):
                received += self.request_batch(later[start : start + BATCH_LIMIT])
            return received

        return replies

    def close(self) -> None:
        """Closes the connection."""
        self._socket.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, host: str, port: int, start_s: float | None) -> None:
        with self._explaining("connecting"):
            self._socket = _connect(host, port, self.timeout_s)
        try:
            self._reader = FrameReader(self._socket)
            deadline = time.monotonic() + self._limit_s(start_s)
            with self._explaining("waiting for its greeting (it takes one client at a time)", start_s):
                greeting = bytes(self._read(deadline, starting=start_s is not None))
            if not greeting.startswith(b"connected"):
                raise UnrealCVError(f"The server at {self._peer} greeted us with {greeting[:80]!r}.")
        except BaseException:
            self.close()
            raise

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

    def _receive(self, ids: list[int], commands: list[str]) -> list[Reply]:
        start_s, self._first_reply_s = self._first_reply_s, None
        deadline = time.monotonic() + self._limit_s(start_s)
        wanted = dict(zip(ids, commands, strict=True))
        bodies: dict[int, bytes] = {}
        more = f" and {len(commands) - 1} more" if len(commands) > 1 else ""
        with self._explaining(f"waiting for the reply to {commands[0]!r}{more}", start_s):
            while len(bodies) < len(wanted):
                payload = self._read(deadline, starting=start_s is not None)
                digits, colon, _ = bytes(payload[:12]).partition(b":")
                if not (colon and digits.isdigit() and int(digits) in self._unanswered):
                    raise UnrealCVError(
                        f"The server at {self._peer} sent a reply with an id that no request has: "
                        f"{bytes(payload[:40])!r}, while id {ids[len(bodies)]} was due."
                    )
                id = int(digits)
                self._unanswered.remove(id)
                if id in wanted:  # otherwise it is a late reply to a request that already timed out
                    bodies[id] = bytes(payload[len(digits) + 1 :])
        if self._launch:
            self._launch.answered = True
        return [self._decode(command, bodies[id]) for id, command in wanted.items()]

    def _limit_s(self, start_s: float | None) -> float:
        return max(self.timeout_s, start_s or 0)

    def _read(self, deadline: float, starting: bool) -> memoryview:
        while starting and time.monotonic() + POLL_S < deadline:
            watchdog.progress()  # a level that is loading must not count as a hung step
            with suppress(TimeoutError):
                return self._reader.read(time.monotonic() + POLL_S)
        return self._reader.read(deadline)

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
    def _explaining(self, activity: str, start_s: float | None = None) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            limit_s = self._limit_s(start_s)
            cure = " Raise start_timeout_s if its level is just slow to load." if start_s else ""
            raise UnrealCVTimeout(
                f"The UnrealCV server at {self._peer} timed out after {limit_s:g} s, {activity}.{cure}"
            ) from None
        except OSError as error:
            raise UnrealCVError(f"Lost the UnrealCV server at {self._peer}, {activity}: {error}.") from None


def _connect(host: str, port: int, timeout_s: float) -> socket.socket:
    """Connects by TCP, or else to the Unix socket that a Linux server switches to after its first client."""
    try:
        connection = socket.create_connection((host, port), timeout_s)
    except ConnectionRefusedError:
        if host not in LOCAL_HOSTS:
            raise
        # The kernel does not list a container's sockets, but /tmp may be shared with one.
        for path in [*unix_sockets(port), STOCK_PATH.format(port=port)]:
            with socket.socket(socket.AF_UNIX) as local, suppress(FileNotFoundError, ConnectionRefusedError):
                local.settimeout(timeout_s)
                local.connect(path)
                return local.dup()
        raise
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A listener that closes during the handshake may send no reset. We only wait for its greeting and send
    # nothing, so only a keepalive probe detects that.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    return connection
