"""The `marl-crowd-sim` program: serves one client at a time, on loopback."""

import argparse
import os
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from marl.binaries.crowd_sim.scenes import SCENES
from marl.errors import UnrealCVError
from marl.simulators.protocol import FrameReader, frame

if TYPE_CHECKING:
    from marl.binaries.crowd_sim.commands import Scene

MAX_COMMAND = 1 << 16


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="marl-crowd-sim", description="A walking crowd, served over UnrealCV.", allow_abbrev=False
    )
    parser.add_argument("-cvport", type=int, default=9000, help="TCP port on 127.0.0.1 (default 9000)")
    parser.add_argument("-people", type=int, default=7, choices=range(1, 41), metavar="1..40")
    parser.add_argument("-seed", type=int, default=0)
    parser.add_argument("-scene", default="open", choices=SCENES)
    options, ignored = parser.parse_known_args()
    if ignored:  # Unreal's launch flags, so that one command line serves both
        print(f"Ignoring {' '.join(ignored)}", flush=True)

    scene = _warm_scene(options.people, abs(options.seed), options.scene)
    try:
        listener = socket.create_server(("127.0.0.1", options.cvport))
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {options.cvport}: {error}")
    print(f"Listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    with listener, suppress(KeyboardInterrupt):
        while True:
            connection, _ = listener.accept()
            with connection:
                try:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    serve(scene, connection)
                except (OSError, UnrealCVError) as error:
                    print(f"Client gone: {error}", flush=True)


def serve(scene: "Scene", connection: socket.socket) -> None:
    connection.sendall(frame(b"connected to marl-crowd-sim"))
    reader = FrameReader(connection, MAX_COMMAND)
    while True:
        frames: list[bytes] = []
        # One write for a whole batch wakes the client once.
        while not frames or (reader.has_frame and len(frames) < 32):
            id, colon, command = bytes(reader.read()).partition(b":")
            if not (colon and id.isdigit()):
                frames.append(frame(b"error Malformed raw message: expected <id>:<command>"))
                continue
            reply = scene.execute(command.decode(errors="replace"))
            frames.append(frame(id, colon, *([reply.encode()] if isinstance(reply, str) else reply)))
        connection.sendall(b"".join(frames))


def _warm_scene(people: int, seed: int, name: str) -> "Scene":
    """Compiles before the port opens, so that no request waits for it."""
    from marl.binaries.crowd_sim.commands import Scene

    # Of simulators that start together, one compiles and the rest read its cache.
    with FileLock(Path(tempfile.gettempdir(), f"marl-crowd-sim-{os.getuid()}.lock")):
        Scene(1, 0, "hall").execute("vget /camera/0/lit bmp")
    return Scene(people, seed, name)
