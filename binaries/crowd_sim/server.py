"""The `marl-crowd-sim` program: serves one client at a time, on loopback."""

import argparse
import gc
import os
import queue
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from marl.binaries.crowd_sim.pawn import PAWNS
from marl.binaries.crowd_sim.scenes import SCENES
from marl.errors import UnrealCVError
from marl.simulators.protocol import FrameReader, frame

if TYPE_CHECKING:
    from marl.binaries.crowd_sim.commands import Scene

MAX_COMMAND = 1 << 16
GREETING = frame(b"connected to marl-crowd-sim")


def main() -> None:
    """Runs the server. Like UnrealCV, it greets a client at once, but replies only after loading."""
    parser = argparse.ArgumentParser(
        prog="marl-crowd-sim", description="A walking crowd, served over UnrealCV.", allow_abbrev=False
    )
    parser.add_argument("-cvport", type=int, default=9000, help="TCP port on 127.0.0.1 (default 9000)")
    parser.add_argument("-people", type=int, default=7, choices=range(1, 41), metavar="1..40")
    parser.add_argument("-seed", type=int, default=0)
    parser.add_argument("-scene", default="open", choices=SCENES)
    parser.add_argument("-pawn", default="flying", choices=PAWNS, help="the kind of pawn that has camera 0")
    parser.add_argument("-loadtime", type=float, default=0, help="extra seconds of simulated level loading")
    options, ignored = parser.parse_known_args()
    if not 0 <= options.loadtime <= 86_400:
        parser.error("-loadtime must be from 0 to 86400 seconds")
    if ignored:  # Unreal's launch flags, so that one command line serves both
        print(f"Ignoring {' '.join(ignored)}", flush=True)

    try:
        listener = socket.create_server(("127.0.0.1", options.cvport))
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {options.cvport}: {error}")
    print(f"Listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    greeted: queue.Queue[socket.socket] = queue.Queue()
    threading.Thread(target=_greet, args=[listener, greeted], daemon=True).start()
    with suppress(KeyboardInterrupt):
        time.sleep(options.loadtime)
        gc.disable()  # loading makes many objects, and little garbage
        scene = _warm_scene(options.people, abs(options.seed), options.scene, options.pawn)
        gc.freeze()
        gc.enable()
        print("Level loaded", flush=True)
        while True:
            with greeted.get() as connection:
                try:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _answer(scene, connection)
                except (OSError, UnrealCVError) as error:
                    print(f"Client gone: {error}", flush=True)
            greeted.task_done()


def serve(scene: "Scene", connection: socket.socket) -> None:
    """Greets one client, and answers it until it leaves."""
    connection.sendall(GREETING)
    _answer(scene, connection)


def _greet(listener: socket.socket, greeted: queue.Queue[socket.socket]) -> None:
    while True:
        connection, _ = listener.accept()
        with suppress(OSError):  # the first read reports it
            connection.sendall(GREETING)
        greeted.put(connection)
        greeted.join()  # one client at a time


def _answer(scene: "Scene", connection: socket.socket) -> None:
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


def _warm_scene(people: int, seed: int, name: str, pawn: str) -> "Scene":
    """Builds the scene, and compiles the renderer now so that later requests are fast."""
    from marl.binaries.crowd_sim.commands import Scene

    # When several simulators start together, one compiles and the rest read its cache.
    with FileLock(Path(tempfile.gettempdir(), f"marl-crowd-sim-{os.getuid()}.lock")):
        Scene(1, 0, "hall").execute("vget /camera/0/lit bmp")
    return Scene(people, seed, name, pawn)
