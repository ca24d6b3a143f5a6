"""One simulator, and the UnrealCV commands that the task sends it."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from marl.envs.active_pose.options import Build, Options
from marl.envs.active_pose.vision import find_boxes
from marl.errors import ConfigError, MarlError, UnrealCVError, UnrealCVRefusal
from marl.simulators import Simulator, UnrealCVClient, decode_image

NUMBER = re.compile(r"(?<![\w.])[-+]?[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?")  # not the 01 of spine_01


class Shot(NamedTuple):
    frames: list[np.ndarray]  # one per camera
    masks: list[np.ndarray]  # likewise, as uint32
    boxes: np.ndarray  # [cameras, people, 5], from the masks; the target is person 0
    joints: np.ndarray  # [joints, 3]: the target's true pose
    people: np.ndarray  # [people, 3]: where they truly stand


def bundled(scene: str) -> Build:
    commands = {
        "setup": [f"vset /crowd/scene {scene}"],
        "reset": "vset /crowd/reset {seed} {people}",
        "step": "vset /action/game/step",
        "location": "vget /crowd/locations",
    }
    program = [sys.executable, "-m", "marl.binaries.crowd_sim", "-cvport", "{port}"]
    return Build.check({"command": program, "commands": commands})


class Stage:
    def __init__(self, options: Options, place: int) -> None:
        """`place` is this env's among all of the run's."""
        self._options, self._build = options, options.simulator or bundled(options.scene)
        build, count = self._build, options.people
        names = build.people
        self._names = (
            [_fill(names, index=i) for i in range(count)] if isinstance(names, str) else names[:count]
        )
        self._cameras = range(build.first_camera, build.first_camera + options.cameras)
        self._scored = [build.joints.index(name) for name in options.joints]
        self._reads = [
            *(f"vget /camera/{id}/{kind} bmp" for kind in ("lit", "object_mask") for id in self._cameras),
            _fill(build.commands.joints, person=self._names[0]),
            *dict.fromkeys(_fill(build.commands.location, person=name) for name in self._names),
        ]
        self._simulator: Simulator | None = None
        self._pause_at: float | None = None
        with ExitStack() as undo:
            self._client = undo.enter_context(self._connect(place, undo))
            try:
                self._furnish()
            except UnrealCVRefusal as error:  # no restart would help
                raise ConfigError(f"{error}\nSee that env_config.simulator describes this build.") from error
            self.close = undo.pop_all().close

    def reset(self, seed: int) -> None:
        reset, count = self._build.commands.reset, len(self._names)
        commands = [_fill(reset, seed=seed, people=count)] if reset else []
        with self._explaining():
            replies = self._client.request_batch(
                commands + [f"vget /object/{name}/color" for name in self._names]
            )
            colors = [_numbers(reply, 4, "A colour", least=3)[:3] for reply in replies[len(commands) :]]
        self.colors = (np.array(colors) @ [2**16, 2**8, 1]).astype(np.uint32)

    def begin_step(self) -> None:
        """For a build that can only run and pause. Call it on every stage before `shoot` on any."""
        if not self._build.commands.step:
            with self._explaining():
                self._client.request(self._build.commands.resume)
            self._pause_at = time.monotonic() + self._build.step_s

    def shoot(self, positions: np.ndarray, angles: np.ndarray, advance: bool) -> Callable[[], Shot]:
        """Places the cameras and asks for their frames; the function returned waits for them."""
        build = self._build
        commands = [build.commands.step or build.commands.pause] if advance else []
        places = (positions + build.origin).tolist()
        for id, (x, y, z), (pitch, yaw) in zip(self._cameras, places, angles.tolist(), strict=True):
            commands.append(f"vset /camera/{id}/location {x:.3f} {y:.3f} {z:.3f}")
            commands.append(f"vset /camera/{id}/rotation {pitch:.3f} {yaw:.3f} 0")
        if self._pause_at is not None:
            time.sleep(max(self._pause_at - time.monotonic(), 0))
            self._pause_at = None
        with self._explaining():
            replies = self._client.submit_batch(commands + self._reads)

        def wait() -> Shot:
            with self._explaining():
                return self._read(replies()[len(commands) :])

        return wait

    def _connect(self, place: int, undo: ExitStack) -> UnrealCVClient:
        build = self._build
        if build.command:
            self._simulator = simulator = undo.enter_context(
                Simulator(build.command, env=build.env, ini=build.ini, start_timeout_s=build.start_timeout_s)
            )
            return UnrealCVClient(simulator.port, timeout_s=build.timeout_s)
        if place >= len(build.attach):
            raise ConfigError(
                f"env_config.simulator.attach names {len(build.attach)} simulators, but each env "
                "needs its own. Lower num_env_runners and num_envs_per_env_runner."
            )
        host, _, port = build.attach[place].rpartition(":")
        return UnrealCVClient(int(port), host or "127.0.0.1", build.timeout_s)

    def _furnish(self) -> None:
        """Also tries each command, so that a wrong one is refused at once."""
        client, commands, (width, height) = self._client, self._build.commands, self._options.resolution
        with self._explaining():
            setup = [*commands.setup, *[commands.pause] * (not commands.step)]
            setup += ["vset /cameras/spawn"] * (
                self._cameras.stop - len(client.request("vget /cameras").split())
            )
            for id in self._cameras:
                setup += [
                    f"vset /camera/{id}/size {width} {height}",
                    f"vset /camera/{id}/fov {self._options.fov:.3f}",
                ]
            client.request_batch(setup)
        self.reset(0)
        self.begin_step()
        self.shoot(
            np.tile([0.0, 0.0, self._options.highest], (len(self._cameras), 1)),
            np.zeros((len(self._cameras), 2)),
            True,
        )()

    def _read(self, replies: list) -> Shot:
        count, origin = len(self._cameras), self._build.origin
        images = [decode_image(image) for image in replies[: 2 * count]]
        if (size := images[0].shape[1::-1]) != self._options.resolution:
            raise UnrealCVRefusal(
                f"Frames come at {list(size)}, but `resolution` is {list(self._options.resolution)}."
            )
        masks = [mask.view(np.uint32)[..., 0] for mask in images[count:]]
        joints = _numbers(replies[2 * count], 3 * len(self._build.joints), "The pose").reshape(-1, 3)
        people = _numbers(" ".join(replies[2 * count + 1 :]), 3 * len(self._names), "Where people are")
        boxes = np.array([find_boxes(mask, self.colors) for mask in masks])
        return Shot(
            images[:count], masks, boxes, joints[self._scored] - origin, people.reshape(-1, 3) - origin
        )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except MarlError as error:
            if self._simulator:
                error.add_note(self._simulator.describe())
            raise


def _fill(template: str, **values: object) -> str:
    """Not by `format`, since a command may hold JSON."""
    for name, value in values.items():
        template = template.replace(f"{{{name}}}", str(value))
    return template


def _numbers(reply: str | bytes, count: int, what: str, least: int | None = None) -> np.ndarray:
    """From plain numbers, from JSON, or from Unreal's `X=1.0 Y=2.0 Z=3.0`."""
    if not isinstance(reply, str):
        raise UnrealCVError(f"{what} came as {len(reply)} bytes that are not text.")
    try:
        found = np.array(reply.split(), float)
    except ValueError:
        found = np.array(NUMBER.findall(reply), float)
    if not (least or count) <= len(found) <= count:
        raise UnrealCVRefusal(f"{what} should be {count} numbers, but came as {len(found)}: {reply[:200]!r}.")
    return found
