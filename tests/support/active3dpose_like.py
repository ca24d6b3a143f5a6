"""The bundled simulator, behaving as the source of Active3DPose says that its build does.

Its argument is its own folder. Port and frame size come from the `unrealcv.ini` there, read by position.
It listens before its level has loaded, and moves to `PORT.socket` there after its first client.
Ten people of one colour stand still until they are told to walk. Each command is noted in `commands.txt`.
"""

import json
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from marl.binaries.crowd_sim import crowd
from marl.binaries.crowd_sim.commands import Scene
from marl.binaries.crowd_sim.render import mask_color
from marl.binaries.crowd_sim.server import serve
from marl.errors import UnrealCVError

ORIGIN = np.array([-1120, 330, 130])  # of the map SchoolGymDay
HALF_HEIGHT = 82.15
LIMBS = [  # a joint, its bone, and that bone's index on the left and on the right
    ("shoulder", "upperarm", 23, 49),
    ("elbow", "lowerarm", 24, 50),
    ("wrist", "hand", 25, 51),
    ("hip", "thigh", 74, 81),
    ("knee", "calf", 75, 82),
    ("ankle", "foot", 76, 83),
]
BONES = {
    index: (f"{bone}_{side[0]}", f"{side}_{joint}")
    for joint, bone, *indices in LIMBS
    for side, index in zip(("left", "right"), indices, strict=True)
}
REFUSAL = "error Can not find a handler"


class Build(Scene):
    def __init__(self, size):
        super().__init__(10, 0, pawn="walking")
        self.size, self.names = size, [f"human{number}" for number in range(1, 11)]
        self.colors, self.speeds = dict.fromkeys(self.names, (9, 9, 9)), {}
        self.crowd.people[:, crowd.SPEED] = 0
        super().execute("vset /action/game/resume")

    def execute(self, command):
        with open("commands.txt", "a") as notes:
            print(command, file=notes)
        verb, path, *words = command.split()
        if verb == "vbp":
            return self.about_a_person(path, words[0], words[1:])
        parts = path.split("/")[1:]
        if (
            verb == "vbatch"
            or parts[0] == "crowd"
            or parts[-1] in ("step", "size")
            or path == "/cameras/spawn"
        ):
            return REFUSAL
        if path == "/objects":
            return " ".join(["Floor", "human_light", *self.names])
        if parts[0] in ("object", "human"):
            return self.about_a_person(parts[1], f"{verb} {parts[2]}", words)
        if verb == "vset" and parts[-1] == "location":
            words = [f"{each:.3f}" for each in np.array(words, float) - ORIGIN]
        reply = super().execute(" ".join([verb, path, *words]))
        self.cameras[-1].size = self.size
        if parts[-1] == "object_mask":
            mask = np.frombuffer(reply[1], np.uint8).reshape(-1, 4)[:, 2::-1]
            painted = np.zeros((len(mask), 4), np.uint8)
            for index, name in enumerate(self.names):
                painted[(mask == mask_color(index)).all(1), 2::-1] = self.colors[name]
            return [reply[0], painted.tobytes()]
        return reply

    def about_a_person(self, name, what, words):
        if name not in self.names:
            return "error Can not find object"
        self._catch_up()
        index, numbers = self.names.index(name), np.array(words, float)
        person = self.crowd.people[index]
        match what:
            case "vget 3d_keypoint":
                return json.dumps([self.bone(index, number) for number in range(90)])
            case "vget location":
                return "{:.3f} {:.3f} {:.3f}".format(*ORIGIN + np.array([*person[:2], HALF_HEIGHT]))
            case "vget color":
                return "(R={},G={},B={},A=255)".format(*self.colors[name])
            case "vset location":
                person[:2] = (numbers - ORIGIN)[:2]
            case "vset rotation":
                person[crowd.HEADING] = np.radians(numbers[1])
            case "vset color":
                self.colors[name] = tuple(map(int, words))
            case "vset scale":
                person[crowd.SIZE] = numbers[0]
            case "set_dilation":
                self.speeds[name] = 400 * numbers[0]
            case "set_walk_radius":
                person[crowd.SPEED] = self.speeds[name]
            case "destroy":
                self.names.remove(name)
                for part in ("people", "joints", "clothes"):
                    setattr(self.crowd, part, np.delete(getattr(self.crowd, part), index, 0))
            case _:
                return REFUSAL
        crowd._pose(self.crowd.people, self.crowd.joints)
        self._forget_views()
        return "ok"

    def bone(self, person, number):
        name, joint = BONES.get(number, (f"Bip01 Twist {number}", None))
        place = self.crowd.joints[person, crowd.JOINTS.index(joint)] if joint else np.zeros(3)
        return {"Name": name, "KpWorld": dict(zip("XYZ", place + ORIGIN, strict=True))}


def serve_one(listener):
    with listener.accept()[0] as connection, suppress(OSError, UnrealCVError):
        serve(scene, connection)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    text = (folder / "unrealcv.ini").read_text()
    port = int(text.split()[1][-4:])
    with socket.create_server(("127.0.0.1", port)) as first:
        time.sleep(0.5)
        scene = Build(tuple(int(line.partition("=")[2]) for line in text.split("\n")[2:4]))
        serve_one(first)
    with socket.create_server(str(folder / f"{port}.socket"), family=socket.AF_UNIX) as later:
        while True:
            serve_one(later)
