"""What the cameras make of their frames. Nothing here sees ground truth but the boxes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from marl.envs.active_pose import flight
from marl.envs.active_pose.pose_net import CROP, JOINT_COUNT
from marl.envs.active_pose.triangulation import FOCAL, rays, triangulate
from marl.envs.active_pose.vision import cut_crop
from marl.simulators.geometry import camera_axes

MIN_CONFIDENCE = 0.3
HALF_CONFIDENCE_CM = 15.0  # the expected error, across the ray, at which confidence is a half
BODY_CENTRE = 90.0  # the height of a box's middle
PRIOR_WEIGHT = 1 / 150.0**2  # the last estimate counts as one more view, 150 cm unsure


@dataclass
class Belief:
    """For E envs, C cameras, P people (the target first) and J joints."""

    positions: np.ndarray  # [E, C, 3], of the cameras
    angles: np.ndarray  # [E, C, 2]: pitch and yaw
    boxes: np.ndarray  # [E, C, P, 5]
    confidence: np.ndarray  # [E, C, J]
    joints: np.ndarray  # [E, J, 3], of the target
    places: np.ndarray  # [E, P, 3]
    velocities: np.ndarray  # [E, P, 3], in cm a step; a walker's heading

    @classmethod
    def initial(cls, envs: int, cameras: np.ndarray, people: int) -> "Belief":
        """Before any frame: everyone is thought to stand in the middle."""
        shape, middle = (envs, len(cameras)), np.array([0, 0, BODY_CENTRE])
        positions = np.tile(cameras, (envs, 1, 1))
        return cls(
            positions,
            flight.aim(positions, middle),
            np.zeros((*shape, people, 5)),
            np.zeros((*shape, JOINT_COUNT)),
            np.tile(middle, (envs, JOINT_COUNT, 1)),
            np.tile(middle, (envs, people, 1)),
            np.zeros((envs, people, 3)),
        )

    def put(self, indices: np.ndarray, rows: "Belief") -> None:
        for name, array in vars(self).items():
            array[indices] = getattr(rows, name)

    @property
    def lost(self) -> np.ndarray:
        """`[E, J]`: joints that fewer than two cameras are sure of."""
        return (self.confidence > MIN_CONFIDENCE).sum(1) < 2

    def aim(self) -> None:
        """Turns each camera to where the target should be next."""
        self.angles = flight.aim(self.positions, (self.places + self.velocities)[:, :1])

    def update(
        self, frames: list[list[np.ndarray]], boxes: np.ndarray, model: Callable[..., np.ndarray]
    ) -> None:
        self.boxes = boxes
        axes = np.array([[camera_axes(*angles) for angles in env] for env in self.angles.tolist()])
        places = self._locate_people(axes)
        self.joints = self._locate_joints(frames, axes, places[:, 0], model)
        places[:, 0] = np.where(self.lost.all(1, keepdims=True), places[:, 0], self.joints.mean(1))
        moved = (places - self.places).clip(-flight.STRIDE, flight.STRIDE) * [1, 1, 0]
        self.places, self.velocities = places, (self.velocities + moved) / 2

    def _locate_people(self, axes: np.ndarray) -> np.ndarray:
        """Where the rays through a person's boxes meet each other, and the height of a body's middle."""
        directions = rays((self.boxes[..., :2] + self.boxes[..., 2:4]) / 2, axes)
        weights = (self.boxes[..., 4] > 0) / 20.0**2
        # With one view, take the point on its ray at that height.
        reach = (BODY_CENTRE - self.positions[..., 2:]) / np.minimum(directions[..., 2], -1e-3)
        guesses = self.positions[:, :, None] + directions * reach.clip(50, 1000)[..., None]
        steep = ((weights > 0) & (directions[..., 2] < -0.1))[..., None]
        prior = ((guesses * steep).sum(1) + 0.1 * self.places) / (steep.sum(1) + 0.1)
        places = triangulate(self.positions, directions, weights, prior, PRIOR_WEIGHT)
        places[..., :2], places[..., 2] = places[..., :2].clip(-flight.REACH, flight.REACH), BODY_CENTRE
        return places

    def _locate_joints(
        self,
        frames: list[list[np.ndarray]],
        axes: np.ndarray,
        place: np.ndarray,
        model: Callable[..., np.ndarray],
    ) -> np.ndarray:
        seen = self.boxes[:, :, 0, 4] > 0
        crops, squares = np.zeros((*seen.shape, CROP, CROP, 4), np.uint8), np.zeros((*seen.shape, 1, 3))
        for env, camera in np.argwhere(seen).tolist():
            crops[env, camera], squares[env, camera] = cut_crop(
                frames[env][camera], self.boxes[env, camera, 0]
            )
        # One batch for every camera of every env; a fixed size lets the backend keep its plan.
        found = (
            model(crops.reshape(-1, CROP, CROP, 4)).reshape(*seen.shape, JOINT_COUNT, 3) * squares[..., 2:]
        )
        distance = np.linalg.norm(self.positions - place[:, None], axis=-1, keepdims=True)
        error_cm = np.maximum(found[..., 2] * distance / FOCAL, 0.3)
        self.confidence = seen[..., None] / (1 + (error_cm / HALF_CONFIDENCE_CM) ** 2)
        weights = (self.confidence > MIN_CONFIDENCE) / error_cm**2
        # A joint that no one sees keeps its place on the body.
        prior = self.joints + (place - self.joints.mean(1))[:, None]
        return triangulate(
            self.positions, rays(squares[..., :2] + found[..., :2], axes), weights, prior, PRIOR_WEIGHT
        )
