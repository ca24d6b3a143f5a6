"""Ports that stay ours between choosing one and the simulator binding it."""

import random
import socket

import psutil

from marl.errors import SimulatorError

# Above Ray's worker ports, and below those that the kernel gives to outgoing connections.
PORTS = range(20000, 32000)
# The official launcher reads four digits of an ini's port, and takes its own from 9000 up.
INI_PORTS = range(9100, 10000)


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
        self._lock.close()


def is_listening(port: int) -> bool:
    """Asks the kernel, since a trial connection would use up an UnrealCV server's only one."""
    return any(
        connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr.port == port
        for connection in psutil.net_connections("tcp")
    )
