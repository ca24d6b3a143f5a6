"""Closes a simulator's port to other machines. UnrealCV binds every interface and has no authentication."""

import ctypes
import ipaddress
import os
import socket
from collections.abc import Collection
from contextlib import ExitStack

import psutil

PIDFD_OPEN, PIDFD_GETFD = 434, 438  # system calls, on x86 and ARM alike; few C libraries wrap them


def keep_to_loopback(port: int, ours: Collection[int]) -> None:
    """Restricts wildcard listeners on `port` to loopback. `ours` are the simulator's pids.

    Raises OSError if a listener is still reachable from outside.
    """
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port:
            address = ipaddress.ip_address(each.laddr.ip)
            if (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                continue
            if each.pid is None or each.pid not in ours:
                raise OSError("a process that the simulator did not start holds the port")
            if not address.is_unspecified:
                raise OSError(f"it is bound to the address {address}")
            _tie(each.pid, each.fd)


def _tie(pid: int, descriptor: int) -> None:
    """Binds another process's socket to loopback, by setting an option on a duplicate of its descriptor."""
    libc = ctypes.CDLL(None, use_errno=True)

    def checked(result: int) -> int:
        if result < 0:
            raise OSError(f"the system refuses: {os.strerror(ctypes.get_errno())}")
        return result

    with ExitStack() as undo:
        undo.callback(os.close, process := checked(libc.syscall(PIDFD_OPEN, pid, 0)))
        undo.callback(os.close, listener := checked(libc.syscall(PIDFD_GETFD, process, descriptor, 0)))
        # Avoid a Python socket object, which could change the socket's blocking mode for the simulator.
        checked(libc.setsockopt(listener, socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo", 2))
