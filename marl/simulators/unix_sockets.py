"""Finds and cleans up the Unix socket that a Linux UnrealCV server switches to after its first client."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

STOCK_PATH = "/tmp/unrealcv_{port}.socket"
OWN_NAME = "{port}.socket"  # beside the binary
LISTENING = "00010000"  # the kernel's flag


def unix_sockets(port: int) -> list[str]:
    """The Unix sockets of the server on `port`: the default path, or `PORT.socket` next to its binary.

    This asks the kernel, because the binary's location is unknown behind a launcher script or when attaching.
    """
    names = (OWN_NAME.format(port=port), os.path.basename(STOCK_PATH.format(port=port)))
    # psutil drops paths that contain a space.
    rows = [line.split(maxsplit=7) for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()]
    bound = [row[7] for row in rows if len(row) == 8 and row[3] == LISTENING]
    paths = [path for path in bound if os.path.basename(path) in names]
    if all(map(os.path.isabs, paths)):
        return paths
    return [path for path in paths if os.path.isabs(path)] + [
        f"/proc/{each.pid}/cwd/{each.laddr}"
        for each in psutil.net_connections("unix")
        if each.pid and each.laddr in paths and not os.path.isabs(str(each.laddr))
    ]


def likely_files(port: int, neighbours: Iterable[str | os.PathLike[str]]) -> set[Path]:
    """The paths where this port's socket may appear: the default one, and next to each of `neighbours`."""
    beside = {Path(file).expanduser().absolute().parent / OWN_NAME.format(port=port) for file in neighbours}
    return beside | {Path(STOCK_PATH.format(port=port))}


def delete_stale(port: int, files: Iterable[Path]) -> None:
    """Deletes the sockets of a server that has ended. Each launch has a new port, so they would pile up."""
    if unix_sockets(port):
        return
    for file in files:
        with suppress(OSError):
            if file.is_socket():
                file.unlink()
