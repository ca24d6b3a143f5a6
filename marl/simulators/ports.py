"""Reserves ports for simulators, and tracks the simulators that this process is starting on them."""

import random
import socket
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from marl.errors import SimulatorError

# Above Ray's worker ports, and below those that the kernel gives to outgoing connections.
PORTS = range(20000, 32000)
# The official launcher reads four digits of an ini's port, and takes its own from 9000 up.
INI_PORTS = range(9100, 10000)


@dataclass
class Launch:
    """A simulator's start-up progress. Its port opens before its level has loaded."""

    start_timeout_s: float
    ended: Callable[[], bool]
    greeted: bool = False
    answered: bool = False


launches: dict[int, Launch] = {}  # by port, which is all that a client is given


class PortLease:
    """A free TCP port that no other marl process on this machine will choose until `release`."""

    def __init__(self, for_ini: bool = False) -> None:
        ports = INI_PORTS if for_ini else PORTS
        # Not the global generator: runners are seeded, and must not all draw the same ports.
        for port in random.SystemRandom().sample(ports, 200):
            # An abstract socket is a machine-wide lock that needs no file and dies with its process.
            lock = socket.socket(socket.AF_UNIX)
            try:
                lock.bind(f"\0marl-port-{port}")
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            except OSError:
                lock.close()
                continue
            self.port, self._lock = port, lock
            return
        raise SimulatorError(f"Found no free port from {ports.start} to {ports.stop - 1}.")

    def release(self) -> None:
        """Makes the port available to other processes."""
        self._lock.close()


def is_listening(port: int) -> bool:
    """Whether anything listens on `port`. Asks the kernel, since UnrealCV accepts only one TCP connection."""
    return any(
        connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr.port == port
        for connection in psutil.net_connections("tcp")
    )


def listener_on(port: int) -> socket.socket:
    """A socket that listens on this port, on loopback only."""
    return socket.create_server(("127.0.0.1", port), backlog=1)


def next_caller(listener: socket.socket, wait_s: float) -> socket.socket | None:
    """The connection that arrives within this time, if one does. The listener is then closed."""
    listener.settimeout(wait_s)
    try:
        connection, _ = listener.accept()
    except (TimeoutError, BlockingIOError):
        return None
    listener.close()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
