"""A network namespace with only loopback, for programs that bind their ports on every interface.

This file also runs as a script, without site-packages, since a threaded process cannot change its user
namespace.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

NAMESPACES = {"user": 0x10000000, "net": 0x40000000}  # clone flags, in the order that they are entered
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
SCRIPT = [sys.executable, "-I", "-S", os.path.abspath(__file__)]


class PrivateNetwork:
    """A network namespace that lasts until `close`. Raises OSError if the system does not allow one."""

    def __init__(self) -> None:
        pipe = subprocess.PIPE
        with subprocess.Popen(SCRIPT, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as maker:
            assert maker.stdout is not None
            if not (kinds := maker.stdout.readline().split()):
                raise OSError(maker.communicate()[1].strip() or f"its helper exited with {maker.returncode}")
            # The handles keep the namespaces alive, so no process has to.
            self._handles = [os.open(f"/proc/{maker.pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]

    def command(self, *words: str) -> list[str]:
        """Wraps a command so that it runs inside the namespace."""
        return [*SCRIPT, ",".join(f"/proc/{os.getpid()}/fd/{handle}" for handle in self._handles), *words]

    def close(self) -> None:
        """Releases the namespace, which ends when its last program does. Safe to call again."""
        while self._handles:
            os.close(self._handles.pop())


def _call(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")


def _unshare(kinds: list[str]) -> None:
    _call("unshare", sum(NAMESPACES[kind] for kind in kinds))


def _raise_loopback() -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def _make() -> None:
    """Enters a new network namespace, prints the kinds created, and waits for the parent to open them."""
    user, group, kinds = os.geteuid(), os.getegid(), ["net"]
    try:
        _unshare(kinds)
        _raise_loopback()
    except OSError:  # without privileges, create a user namespace first
        _unshare(kinds := list(NAMESPACES))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
        _raise_loopback()
    print(*kinds, flush=True)
    sys.stdin.read()


def _enter(paths: str, *command: str) -> None:
    # Open them all first: the parent's descriptors are unreadable from inside a user namespace.
    for handle in [os.open(path, os.O_RDONLY) for path in paths.split(",")]:
        _call("setns", handle, 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)


if __name__ == "__main__":
    try:
        _enter(*sys.argv[1:]) if sys.argv[1:] else _make()
    except OSError as error:
        sys.exit(str(error))
