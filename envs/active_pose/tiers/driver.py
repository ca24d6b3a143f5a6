"""Drives one simulator with the UnrealCV commands that the task needs."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np

from marl.devices.context import context
from marl.envs.active_pose.options import Build, Options
from marl.envs.active_pose.tiers.base import ABSENT
from marl.envs.active_pose.tiers.replies import read_joints, read_numbers
from marl.envs.active_pose.tiers.templates import fill, person_names, reset_commands, spare_people
from marl.envs.active_pose.vision.crops import find_boxes
from marl.errors import ConfigError, MarlError, UnrealCVRefusal
from marl.simulators import Simulator, UnrealCVClient, decode_image
from marl.simulators.client import Reply

logger = logging.getLogger("marl")
PARKING_HEIGHT = 1000.0  # of the pawn, above the origin


class Capture(NamedTuple):
    """The images and ground truth read from one simulator at one step."""

    frames: list[np.ndarray]  # one per camera
    masks: list[np.ndarray]  # one per camera, as uint32; empty with a detector
    boxes: np.ndarray  # [cameras, people, 5], from the masks; the target is person 0
    joints: np.ndarray  # [joints, 3]: the target's true pose
    people: np.ndarray  # [people, 3]: where they truly stand


def bundled(scene: str) -> Build:
    """The `Build` settings for the bundled simulator."""
    commands = {
        "setup": [f"vset /crowd/scene {scene}"],
        "reset": "vset /crowd/reset {seed} {people}",
        "step": "vset /action/game/step",
        "location": "vget /crowd/locations",
    }
    program = [sys.executable, "-m", "marl.binaries.crowd_sim", "-cvport", "{port}", "-pawn", "walking"]
    return Build.check({"command": program, "commands": commands})


class Driver:
    """Starts or attaches to one simulator, and drives it. `place` is its env's index in the whole run."""

    def __init__(self, options: Options, place: int) -> None:
        self._options, self._build = options, options.simulator or bundled(options.scene)
        self._names = person_names(self._build, options.people)
        self._kinds = ["lit"] if options.detector else ["lit", "object_mask"]
        self._heights = [self._build.origin[2]] * options.people
        self._simulator: Simulator | None = None
        self._pause_at: float | None = None
        with ExitStack() as undo:
            self._client = undo.enter_context(self._connect(place, undo))
            try:
                self._set_up()
            except UnrealCVRefusal as error:  # no restart would help
                raise ConfigError(
                    f"{error}\nCheck that env_config.simulator describes this build."
                ) from error
            self.close = undo.pop_all().close

    def reset(self, seed: int) -> None:
        """Starts an episode, and rereads people's mask colours, which a reset may change."""
        options = self._options.model_copy(update={"people": self._options.crowd_size(seed)})
        self._names = person_names(self._build, options.people)
        commands = reset_commands(self._build, options, seed, self._heights)
        reads = [f"vget /object/{name}/color" for name in self._names if not self._options.detector]
        with self._explaining():
            replies = self._client.request_batch(commands + reads)
            colors = [read_numbers(reply, 4, "A colour", least=3)[:3] for reply in replies[len(commands) :]]
        self.colors = (np.reshape(colors, (-1, 3)) @ [2**16, 2**8, 1]).astype(np.uint32)

    def begin_step(self) -> None:
        """Resumes a build that has no step command. Call it on all drivers before any `capture`."""
        if not self._build.commands.step:
            with self._explaining():
                self._client.request(self._build.commands.resume)
            self._pause_at = time.monotonic() + self._build.step_s

    def capture(self, positions: np.ndarray, angles: np.ndarray, advance: bool) -> Callable[[], Capture]:
        """Moves the cameras and requests their frames. Returns a function that waits for the replies."""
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
            replies = self._client.submit_batch(commands + self._reads())

        def wait() -> Capture:
            with self._explaining():
                return self._read(replies()[len(commands) :])

        return wait

    def _connect(self, place: int, undo: ExitStack) -> UnrealCVClient:
        build, start_s = self._build, self._build.start_timeout_s
        if build.command:
            here = context()
            index = place % (here.runner_envs or here.num_envs)
            simulator = Simulator(
                build.command, env=build.env, ini=build.ini, start_timeout_s=start_s, env_index=index
            )
            self._simulator = undo.enter_context(simulator)
            return UnrealCVClient(simulator.port, timeout_s=build.timeout_s)
        if place >= len(build.attach):
            raise ConfigError(
                f"env_config.simulator.attach names {len(build.attach)} simulators, but each env "
                "needs its own. Lower num_env_runners and num_envs_per_env_runner."
            )
        host, _, port = build.attach[place].rpartition(":")
        return UnrealCVClient(int(port), host or "127.0.0.1", build.timeout_s, start_timeout_s=start_s)

    def _set_up(self) -> None:
        """Prepares the level, and tries every command once, so that a wrong one fails at start-up."""
        commands = self._build.commands
        with self._explaining():
            self._client.request_batch(commands.setup if commands.step else [*commands.setup, commands.pause])
            self._cameras = self._prepare_cameras()
            self._prepare_people()
        self.reset(0)
        self.begin_step()
        positions = np.tile([0.0, 0.0, self._options.highest], (len(self._cameras), 1))
        self.capture(positions, np.zeros((len(positions), 2)), advance=True)()

    def _prepare_cameras(self) -> range:
        """Spawns the cameras and returns their ids. Avoids the pawn's camera 0, which may fall."""
        client, build, options = self._client, self._build, self._options
        first = 1 if build.first_camera is None else build.first_camera
        present = len(client.request("vget /cameras").split())
        missing = range(present, first + options.cameras)
        try:
            client.request_batch([fill(build.commands.spawn, camera=id) for id in missing])
        except UnrealCVRefusal as error:
            if build.first_camera is not None or present < options.cameras:
                raise
            first = 0
            logger.warning(
                f"{error}\nFalling back to camera 0, the player's pawn. In env_config.simulator, set "
                "commands.spawn, or first_camera: 0 if that camera stays where it is put."
            )
        if build.first_camera is None and first:
            x, y, z = build.origin
            client.request(f"vset /camera/0/location {x:.3f} {y:.3f} {z + PARKING_HEIGHT:.3f}")
        ids, (width, height) = range(first, first + options.cameras), options.resolution
        with suppress(UnrealCVRefusal):  # a build may take its size from the ini alone; `_read` checks it
            client.request_batch([f"vset /camera/{id}/size {width} {height}" for id in ids])
        client.request_batch([f"vset /camera/{id}/fov {options.fov:.3f}" for id in ids])
        return ids

    def _prepare_people(self) -> None:
        client, commands = self._client, self._build.commands
        if commands.remove:
            spares = spare_people(self._build, len(self._names), client.request("vget /objects").split())
            client.request_batch([fill(commands.remove, person=name) for name in spares])
        if any("{z}" in command for command in commands.reset):
            self._heights = self._places(client.request_batch(self._place_reads()))[:, 2].tolist()

    def _reads(self) -> list[str]:
        images = [f"vget /camera/{id}/{kind} bmp" for kind in self._kinds for id in self._cameras]
        return [*images, fill(self._build.commands.joints, person=self._names[0]), *self._place_reads()]

    def _place_reads(self) -> list[str]:
        return list(dict.fromkeys(fill(self._build.commands.location, person=name) for name in self._names))

    def _places(self, replies: list[str]) -> np.ndarray:
        return read_numbers(" ".join(replies), 3 * len(self._names), "People's locations").reshape(-1, 3)

    def _read(self, replies: list[Reply]) -> Capture:
        count, origin = len(self._cameras), self._build.origin
        images = [decode_image(image) for image in replies[: len(self._kinds) * count]]
        resolution = list(self._options.resolution)
        for image in images:
            if (size := list(image.shape[1::-1])) != resolution:
                raise UnrealCVRefusal(f"Frames have size {size}, but `resolution` is {resolution}.")
        masks = [mask.view(np.uint32)[..., 0] for mask in images[count:]]
        joints = read_joints(replies[len(images)], self._build.joints, self._options.joints)
        people, boxes = np.full((self._options.people, 3), ABSENT), np.zeros((count, self._options.people, 5))
        people[: len(self._names)] = self._places(replies[len(images) + 1 :])
        for camera, mask in enumerate(masks):
            boxes[camera, : len(self._names)] = find_boxes(mask, self.colors)
        return Capture(images[:count], masks, boxes, joints - origin, people - origin)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except MarlError as error:
            if self._simulator:
                error.add_note(self._simulator.describe())
            raise
