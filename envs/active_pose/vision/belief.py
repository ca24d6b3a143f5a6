"""The team's state estimate from its detections. The only ground truth that it uses is the boxes."""

from dataclasses import dataclass

import numpy as np

from marl.envs.active_pose import flight
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision.triangulation import rays, triangulate

MIN_CONFIDENCE = 0.3
HALF_CONFIDENCE_CM = 15.0  # the expected error, across the ray, at which confidence is a half
BODY_CENTRE = 90.0  # the height of a box's middle
PRIOR_WEIGHT = 1 / 150.0**2  # the previous estimate counts as one more view, with an error of 150 cm
PREDICTION_CM = 12.0  # the assumed error of a joint's predicted position, at a `pose_smoothing` of 0.5
SWING_KEPT = 0.3  # how much of a joint's motion on the body persists; limbs reverse every few steps
FASTEST = 30.0  # the greatest plausible speed of a person, in cm per step


@dataclass
class Belief:
    """The team's estimates, for E envs, C cameras, P people (the target first) and J joints."""

    positions: np.ndarray  # [E, C, 3], of the cameras
    angles: np.ndarray  # [E, C, 2]: pitch and yaw
    commands: np.ndarray  # [E, C, 3 or 5]: their last move and turn
    boxes: np.ndarray  # [E, C, P, 5]
    keypoints: np.ndarray  # [E, C, J, 3]: x, y and expected error, in pixels
    confidence: np.ndarray  # [E, C, J]
    joints: np.ndarray  # [E, J, 3], of the target
    swings: np.ndarray  # [E, J, 3]: joint velocities relative to the body
    places: np.ndarray  # [E, P, 3]
    velocities: np.ndarray  # [E, P, 3], in cm per step
    unseen: np.ndarray  # [E, P]: the steps since any camera saw each

    @classmethod
    def initial(cls, envs: int, options: Options) -> "Belief":
        """The belief before any frame: everyone stands in the middle."""
        shape, middle = (envs, options.cameras), np.array([0, 0, BODY_CENTRE])
        positions, joints = np.tile(flight.ring(options), (envs, 1, 1)), len(options.joints)
        return cls(
            positions,
            flight.aim(positions, middle),
            np.zeros((*shape, flight.Controls(options).axes)),
            np.zeros((*shape, options.people, 5)),
            np.zeros((*shape, joints, 3)),
            np.zeros((*shape, joints)),
            np.tile(middle, (envs, joints, 1)),
            np.zeros((envs, joints, 3)),
            np.tile(middle, (envs, options.people, 1)),
            np.zeros((envs, options.people, 3)),
            np.full((envs, options.people), np.inf),
        )

    def put(self, indices: np.ndarray, rows: "Belief") -> None:
        """Overwrites the envs at `indices` with `rows`."""
        for name, array in vars(self).items():
            array[indices] = getattr(rows, name)

    @property
    def lost(self) -> np.ndarray:
        """A mask `[E, J]` of the joints that fewer than two cameras detect with confidence."""
        return (self.confidence > MIN_CONFIDENCE).sum(1) < 2

    @property
    def visible(self) -> np.ndarray:
        """`[E, P]`: the people whom any camera sees."""
        return self.boxes[..., 4].max(1) > 0

    def aim(self) -> None:
        """Turns each camera to where the target should be next."""
        self.angles = flight.aim(self.positions, (self.places + self.velocities)[:, :1])

    def update(
        self,
        boxes: np.ndarray,
        keypoints: np.ndarray,
        subsets: np.ndarray,
        options: Options,
        smoothing: float,
    ) -> np.ndarray:
        """Updates the belief. Returns a pose `[E, S, J, 3]` per camera subset; the last must have all."""
        tracked = self.visible
        self.boxes, self.keypoints, axes = boxes, keypoints, flight.view_axes(self.angles)
        self.unseen = np.where(self.visible, 0, self.unseen + 1)
        places = locate_people(boxes, self.positions, axes, self.places, options)
        poses = self._locate_joints(axes, places[:, 0], subsets, options, smoothing)
        walked = poses[:, -1] - self.joints
        self.joints, self.swings = poses[:, -1].copy(), walked - walked.mean(1, keepdims=True)
        places[:, 0] = np.where(self.lost.all(1, keepdims=True), places[:, 0], self.joints.mean(1))
        moved = (places - self.places).clip(-FASTEST, FASTEST) * [1, 1, 0] * tracked[..., None]
        self.places, self.velocities = places, (self.velocities + moved) / 2
        return poses

    def _locate_joints(
        self, axes: np.ndarray, place: np.ndarray, subsets: np.ndarray, options: Options, smoothing: float
    ) -> np.ndarray:
        distance = np.linalg.norm(self.positions - place[:, None], axis=-1, keepdims=True)
        error_cm = np.maximum(self.keypoints[..., 2] * distance / options.focal, 0.3)
        self.confidence = (self.boxes[:, :, :1, 4] > 0) / (1 + (error_cm / HALF_CONFIDENCE_CM) ** 2)
        # Numba would recompile for another memory layout, which could exceed the step's timeout.
        weights = np.ascontiguousarray((self.confidence > MIN_CONFIDENCE) / error_cm**2)
        # A joint that no one sees keeps its place on the body.
        prior = self.joints + (place - self.joints.mean(1))[:, None]
        directions = rays(self.keypoints[..., :2], axes, options)
        ransac_cm = float(options.ransac_cm)
        poses = triangulate(self.positions, directions, weights, prior, PRIOR_WEIGHT, subsets, ransac_cm)
        if not smoothing:
            return poses
        # The prediction counts as one more view, so joints that are seen well hardly move.
        expected = self.joints + self.velocities[:, :1] + SWING_KEPT * self.swings
        expected += np.median(poses[:, -1] - expected, 1, keepdims=True)
        weight = smoothing / (1 - smoothing) / PREDICTION_CM**2
        return triangulate(
            self.positions, directions, weights, expected, PRIOR_WEIGHT + weight, subsets, ransac_cm
        )


def locate_people(
    boxes: np.ndarray, positions: np.ndarray, axes: np.ndarray, last: np.ndarray, options: Options
) -> np.ndarray:
    """Triangulates people's positions `[E, P, 3]` from their boxes' centres, at a fixed body height."""
    directions = rays((boxes[..., :2] + boxes[..., 2:4]) / 2, axes, options)
    weights, everyone = (boxes[..., 4] > 0) / 20.0**2, np.array([2 ** positions.shape[1] - 1])
    # With one view, take the point on its ray at that height.
    reach = (BODY_CENTRE - positions[..., 2:]) / np.minimum(directions[..., 2], -1e-3)
    guesses = positions[:, :, None] + directions * reach.clip(50, 1000)[..., None]
    steep = ((weights > 0) & (directions[..., 2] < -0.1))[..., None]
    prior = ((guesses * steep).sum(1) + 0.1 * last) / (steep.sum(1) + 0.1)
    places = triangulate(positions, directions, weights, prior, PRIOR_WEIGHT, everyone, 0.0)[:, 0]
    places[..., :2], places[..., 2] = places[..., :2].clip(-options.reach, options.reach), BODY_CENTRE
    return places
