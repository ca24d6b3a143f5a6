"""One simulator, and the UnrealCV commands that the task sends it."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from marl.envs.active_pose.vision import FOV, HEIGHT, WIDTH, find_boxes
from marl.errors import MarlError
from marl.simulators import Simulator, UnrealCVClient, decode_image

COMMAND = [sys.executable, "-m", "marl.binaries.crowd_sim", "-cvport", "{port}"]


class Shot(NamedTuple):
    frames: list[np.ndarray]  # one per camera
    boxes: np.ndarray  # [cameras, people, 5], from the object masks; the target is person 0
    joints: np.ndarray  # [joints, 3]: the target's true pose


class Stage:
    def __init__(self, cameras: int, people: int) -> None:
        self._people = people
        self._simulator = Simulator(COMMAND)
        try:
            self._client = UnrealCVClient(self._simulator.port)
            self._furnish(cameras, people)
        except BaseException:
            self._simulator.close()
            raise

    def _furnish(self, cameras: int, people: int) -> None:
        setup = ["vset /cameras/spawn"] * (cameras - 1)
        for id in range(cameras):
            setup += [f"vset /camera/{id}/size {WIDTH} {HEIGHT}", f"vset /camera/{id}/fov {FOV}"]
        self._client.request_batch(setup)
        self.reset(0)
        replies = self._client.request_batch([f"vget /object/person_{id}/color" for id in range(people)])
        colors = [bytes(map(int, re.findall(r"\d+", reply)[:3])) for reply in replies]
        self._colors = np.array([int.from_bytes(color) for color in colors], np.uint32)
        self._reads = [
            f"vget /camera/{id}/{kind} bmp" for kind in ("lit", "object_mask") for id in range(cameras)
        ]
        self._reads.append("vget /human/person_0/3d_keypoint")

    def reset(self, seed: int) -> None:
        with self._explaining():
            self._client.request(f"vset /crowd/reset {seed} {self._people}")

    def shoot(self, positions: np.ndarray, angles: np.ndarray, advance: bool) -> Callable[[], Shot]:
        """Places the cameras and asks for their frames; the function returned waits for them."""
        commands = ["vset /action/game/step"] if advance else []
        for id, ((x, y, z), (pitch, yaw)) in enumerate(zip(positions.tolist(), angles.tolist(), strict=True)):
            commands.append(f"vset /camera/{id}/location {x:.3f} {y:.3f} {z:.3f}")
            commands.append(f"vset /camera/{id}/rotation {pitch:.3f} {yaw:.3f} 0")
        with self._explaining():
            replies = self._client.submit_batch(commands + self._reads)

        def wait() -> Shot:
            with self._explaining():
                *encoded, joints = replies()[len(commands) :]
            images = [decode_image(image) for image in encoded]
            frames, masks = images[: len(positions)], images[len(positions) :]
            boxes = np.array([find_boxes(mask.view(np.uint32)[..., 0], self._colors) for mask in masks])
            return Shot(frames, boxes, np.array(joints.split(), float).reshape(-1, 3))

        return wait

    def close(self) -> None:
        self._client.close()
        self._simulator.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except MarlError as error:
            error.add_note(self._simulator.describe())
            raise
