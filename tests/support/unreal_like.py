"""The bundled simulator, behaving as a user's Unreal build may.

It reads its port from the `unrealcv.ini` that is its argument, starts slowly, runs until it is paused, has no
step or reset command, and names and words things its own way. Its level lies far from the origin, and
its pawn walks. Once its first client has gone, it listens on a Unix socket alone.
"""

import configparser
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress

import numpy as np

from marl.binaries.crowd_sim.commands import Scene
from marl.binaries.crowd_sim.crowd import JOINTS
from marl.binaries.crowd_sim.server import serve
from marl.errors import UnrealCVError

ORIGIN = np.array([10_000, -5_000, 200])
BONES = ["spine_01", *reversed(JOINTS)]


class Build(Scene):
    def execute(self, command):
        words, run = command.replace("BP_Walker_C_", "person_").split(), super().execute
        if words[0] == "vbp" and words[2] == "GetBones":
            joints = (
                np.array(run(f"vget /human/{words[1]}/3d_keypoint").split(), float).reshape(-1, 3) + ORIGIN
            )
            places = [joints.mean(0), *joints[::-1]]
            return json.dumps(
                {
                    name: dict(zip("XYZ", place, strict=True))
                    for name, place in zip(BONES, places, strict=True)
                }
            )
        if any(word in command for word in ("/crowd/", "/human/", "/game/step", "/person_")):
            return "error Can not find a handler"
        if words[0] == "vset" and words[1].endswith("/location"):
            words[2:] = [f"{each:.3f}" for each in np.array(words[2:], float) - ORIGIN]
        reply = run(" ".join(words))
        if words[0] == "vget" and words[1].endswith("/location"):
            return "X={:.3f} Y={:.3f} Z={:.3f}".format(*np.array(reply.split(), float) + ORIGIN)
        return reply


def serve_one(listener):
    with listener.accept()[0] as connection, suppress(OSError, UnrealCVError):
        serve(scene, connection)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    scene = Build(3, 0, pawn="walking")
    scene.execute("vget /camera/0/lit bmp")
    scene.execute("vset /action/game/resume")
    time.sleep(1.5)
    (ini := configparser.ConfigParser()).read(sys.argv[1])
    port = ini.getint("UnrealCV.Core", "Port")
    with socket.create_server(("127.0.0.1", port)) as first:
        serve_one(first)
    path = f"/tmp/unrealcv_{port}.socket"
    try:
        with socket.create_server(path, family=socket.AF_UNIX) as later:
            while True:
                serve_one(later)
    finally:
        os.unlink(path)
