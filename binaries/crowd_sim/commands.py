"""The UnrealCV commands that the simulator answers."""

import io
import math
import re
import time
from collections.abc import Callable

import numpy as np

from marl.binaries.crowd_sim import crowd
from marl.binaries.crowd_sim.pawn import Pawn
from marl.binaries.crowd_sim.render import Camera, mask_color, render
from marl.binaries.crowd_sim.scenes import SCENES
from marl.simulators.images import plugin_bmp_header

Reply = str | list[bytes | memoryview]
MAX_SIDE = 4096
MAX_CAMERAS = 64
COLOR = "(R={},G={},B={},A=255)"
FIXED_POINT = re.compile(r"[-+]?([0-9]{1,15}\.?[0-9]*|\.[0-9]+)")


class CommandError(Exception):
    """A refused command, which is answered with `error`."""


class Scene:
    """The crowd and its cameras. It starts paused, so that time moves only by `vset /action/game/step`.

    Camera 0 is the eyes of the player's pawn.
    """

    def __init__(self, people: int, seed: int, name: str = "open", pawn: str = "flying") -> None:
        self._ground = SCENES[name]
        self.crowd = crowd.Crowd(people, seed, self._ground)
        self.cameras = [Camera()]
        self.pawn = Pawn(pawn, self.cameras[0])
        self._clock: float | None = None  # while unpaused: the wall time that has been simulated
        # Keyed by verb and path, with * for a camera's id or a person's name.
        self._commands: dict[str, Callable[..., Reply | None]] = {
            "vget /unrealcv/version": lambda: "v1.0.1",
            "vget /unrealcv/status": lambda: "Is Listening\nClient Connected",
            "vget /unrealcv/help": lambda: "\n".join(self._commands),
            "vget /cameras": lambda: " ".join(f"Camera_{id}" for id in range(len(self.cameras))),
            "vset /cameras/spawn": self._spawn,
            "vset /objects/spawn": self._spawn_object,
            "vget /camera/*/location": lambda id: _text(self._camera(id).location),
            "vget /camera/*/rotation": lambda id: _text(self._camera(id).rotation),
            "vget /camera/*/fov": lambda id: _text([self._camera(id).fov]),
            "vget /camera/*/size": lambda id: "{} {}".format(*self._camera(id).size),
            "vset /camera/*/location": self._place,
            "vset /camera/*/rotation": lambda id, p, y, r: self._set(id, "rotation", _numbers(p, y, r)),
            "vset /camera/*/fov": lambda id, fov: self._set(id, "fov", _within(fov, 1, 170)),
            "vset /camera/*/size": self._resize,
            "vget /camera/*/lit": lambda id, format: self._image(id, "lit", format),
            "vget /camera/*/object_mask": lambda id, format: self._image(id, "object_mask", format),
            "vget /camera/*/depth": lambda id, format: self._image(id, "depth", format),
            "vget /objects": lambda: " ".join(f"person_{id}" for id in range(len(self.crowd.people))),
            "vget /object/*/location": self._location,
            "vget /object/*/rotation": self._heading,
            "vget /object/*/color": lambda name: COLOR.format(*mask_color(self._person(name))),
            "vget /human/*/3d_keypoint": self._joints,
            "vget /human/joints": lambda: " ".join(crowd.JOINTS),
            "vget /action/game/is_paused": lambda: str(self._clock is None).lower(),
            "vset /action/game/pause": lambda: setattr(self, "_clock", None),
            "vset /action/game/resume": lambda: setattr(self, "_clock", time.monotonic()),
            "vset /action/game/step": self._step,
            "vset /crowd/reset": self._reset,
            "vset /crowd/scene": self._choose,
            "vget /crowd/locations": lambda: _text((self.crowd.people[:, :3] * [1, 1, 0]).ravel().tolist()),
        }

    def execute(self, command: str) -> Reply:
        """The reply to one command."""
        self._catch_up()
        verb, _, rest = command.strip().partition(" ")
        path, *arguments = rest.split() or [""]
        if verb == "vbatch" and path.isdigit():
            return "ok"  # commands run in order, and a paused crowd does not move between them
        parts = path.split("/")
        if len(parts) == 4 and parts[1] != "action":
            arguments.insert(0, parts[2])
            parts[2] = "*"
        handler = self._commands.get(f"{verb} {'/'.join(parts)}")
        if handler is None:
            return f"error Can not find a handler for URI '{command[:200]}'"
        wanted = handler.__code__.co_argcount - (1 if hasattr(handler, "__self__") else 0)
        if len(arguments) != wanted:
            return f"error Wrong number of arguments in '{command[:200]}'"
        try:
            return handler(*arguments) or "ok"
        except CommandError as error:
            return f"error {error}"

    def _catch_up(self) -> None:
        if self._clock is not None:
            steps = int((time.monotonic() - self._clock) / crowd.STEP_S)
            self._clock += steps * crowd.STEP_S
            for _ in range(min(steps, 1000)):
                self._step()

    def _step(self) -> None:
        self.crowd.step()
        self.pawn.step(crowd.STEP_S)
        self._forget_views()

    def _reset(self, seed: str, people: str) -> None:
        count = int(_within(people, 1, crowd.MAX_PEOPLE))
        self.crowd = crowd.Crowd(count, int(_within(seed, 0, 2**48)), self._ground)
        self._forget_views()

    def _choose(self, name: str) -> None:
        """Sets the scene, from the next reset on."""
        if name not in SCENES:
            raise CommandError(f"The scenes are {', '.join(SCENES)}, not {name}")
        self._ground = SCENES[name]

    def _forget_views(self) -> None:
        for camera in self.cameras:
            camera.view = None

    def _spawn(self) -> str:
        if len(self.cameras) == MAX_CAMERAS:
            raise CommandError(f"There can be {MAX_CAMERAS} cameras at most")
        self.cameras.append(Camera())
        return f"Camera_{len(self.cameras) - 1}"

    def _spawn_object(self, kind: str, name: str) -> str:
        if kind != "FusionCameraActor":
            raise CommandError(f"Only a FusionCameraActor can be spawned, not a {kind}")
        self._spawn()
        return name

    def _place(self, id: str, x: str, y: str, z: str) -> None:
        if self._camera(id) is self.pawn.eyes:
            self.pawn.move_to(_numbers(x, y, z))
        else:
            self._set(id, "location", _numbers(x, y, z))

    def _location(self, name: str) -> str:
        if name == Pawn.NAME:
            return _text(self.pawn.location)
        return _text([*self._state(name)[[crowd.X, crowd.Y]], 0])

    def _camera(self, id: str) -> Camera:
        return self.cameras[_index(id, len(self.cameras), f"Invalid sensor id {id}")]

    def _person(self, name: str) -> int:
        id = name.removeprefix("person_") if name.startswith("person_") else ""
        return _index(id, len(self.crowd.people), f"Can not find object {name}")

    def _state(self, name: str) -> np.ndarray:
        return self.crowd.people[self._person(name)]

    def _joints(self, name: str) -> str:
        return _text(self.crowd.joints[self._person(name)].ravel().tolist())

    def _heading(self, name: str) -> str:
        return _text([0, (math.degrees(self._state(name)[crowd.HEADING]) + 180) % 360 - 180, 0])

    def _set(self, id: str, name: str, value: object) -> None:
        camera = self._camera(id)
        setattr(camera, name, value)
        camera.view = None

    def _resize(self, id: str, width: str, height: str) -> None:
        self._set(id, "size", (int(_within(width, 1, MAX_SIDE)), int(_within(height, 1, MAX_SIDE))))

    def _image(self, id: str, kind: str, format: str) -> Reply:
        formats = ["npy"] if kind == "depth" else ["bmp", "png"]
        if format not in formats:
            raise CommandError(f"{kind} comes as {' or '.join(formats)}, not {format}")
        camera = self._camera(id)
        if camera.view is None:
            camera.view = render(self.crowd, camera)
        image = getattr(camera.view, kind)
        if format == "bmp":
            return [plugin_bmp_header(*camera.size), image.data.cast("B")]
        if format == "npy":
            file = io.BytesIO()
            np.save(file, image)
            return [file.getvalue()]

        import cv2  # slow to load, and not needed on the fast path

        return [cv2.imencode(".png", image.view(np.uint8).reshape(*image.shape, 4))[1].tobytes()]


def _numbers(*words: str) -> tuple[float, ...]:
    for word in words:
        if not FIXED_POINT.fullmatch(word):  # as strict as Unreal, so that clients tested here work there
            raise CommandError(f"{word} is not a fixed-point number")
    return tuple(map(float, words))


def _within(word: str, low: float, high: float) -> float:
    (number,) = _numbers(word)
    if not low <= number <= high:
        raise CommandError(f"{word} is not from {low} to {high}")
    return number


def _index(word: str, count: int, message: str) -> int:
    if not (word.isdecimal() and len(word) < 9 and int(word) < count):
        raise CommandError(message)
    return int(word)


def _text(numbers: list[float] | tuple[float, ...]) -> str:
    return " ".join([f"{number:.3f}" for number in numbers])
