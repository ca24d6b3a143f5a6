"""What a camera's policy is told: the team's estimates, in that camera's level frame and in metres."""

import numpy as np

from marl.envs.active_pose import flight
from marl.envs.active_pose.belief import Belief
from marl.envs.active_pose.vision import HEIGHT, WIDTH


def observe(belief: Belief, others: int) -> np.ndarray:
    """`[E, C, features]`, with the `others` people nearest to each camera's line of sight."""
    envs, cameras = belief.positions.shape[:2]
    target = belief.places[:, None, :1] * [1, 1, 0]  # [E, 1, 1, 3], on the floor
    to_own = flight.level_axes(belief.angles[..., 1]).swapaxes(-1, -2) / 100

    team = (belief.positions[:, None] - target) @ to_own  # [E, C, C, 3], from the target
    distance = np.hypot(team[..., :1], team[..., 1:2]) + 1e-6
    confidence = np.broadcast_to(belief.confidence.mean(-1)[:, None, :, None], distance.shape)
    team = np.concatenate([team[..., :2] / distance, distance, team[..., 2:], confidence], -1)
    # Oneself first, then round the target, so that a feature means the same to every camera.
    bearing = np.arctan2(team[..., 1], team[..., 0])
    bearing[:, range(cameras), range(cameras)] = -np.inf
    team = np.take_along_axis(team, bearing.argsort(-1)[..., None], 2)

    places = ((belief.places[:, None] - target) @ to_own)[..., :2]  # [E, C, P, 2]
    headings = (belief.velocities[:, None] @ to_own)[..., :2]
    corners = belief.boxes[..., :4]
    sizes = corners[..., 2:] - corners[..., :2]
    seen = belief.boxes[..., 4:] > 0
    middles = seen * ((corners[..., :2] + sizes / 2) / [WIDTH, HEIGHT] - 0.5)
    shared = np.minimum(corners[..., 2:], corners[..., :1, 2:]) - np.maximum(
        corners[..., :2], corners[..., :1, :2]
    )
    overlap = shared.clip(0).prod(-1, keepdims=True) / (sizes[..., :1, :].prod(-1, keepdims=True) + 1)
    people = np.concatenate([headings, middles, sizes / [WIDTH, HEIGHT], seen, overlap, places], -1)
    off_line = np.hypot(
        places[..., 1:, 0] - places[..., 1:, 0].clip(-team[:, :, :1, 2], 0), places[..., 1:, 1]
    )
    nearest = np.take_along_axis(people[:, :, 1:], off_line.argsort(-1)[..., :others, None], 2)

    centre = (-belief.positions[:, :, None] @ to_own)[..., :2]  # tells where the walls are
    parts = [team[:, :, 0, 2:], centre, team[:, :, 1:], people[:, :, 0, :7], nearest]
    return np.concatenate([part.reshape(envs, cameras, -1) for part in parts], -1, dtype=np.float32)


def true_state(belief: Belief, joints: np.ndarray) -> np.ndarray:
    """For the critic and the mixer: how wrong the estimate is, and where the cameras really stand."""
    offsets = (belief.positions - joints.mean(1, keepdims=True)) / 100
    error = np.linalg.norm(belief.joints - joints, axis=-1).mean(1, keepdims=True)
    parts = [np.log1p(error), np.hypot(offsets[..., 0], offsets[..., 1]), offsets[..., 2]]
    return np.concatenate(parts, -1, dtype=np.float32)
