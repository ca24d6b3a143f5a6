"""A camera's observation: the team's estimates, in metres, in that camera's yaw-aligned frame.

The origin is the floor under the target. A row of zeros means that no person is there.
"""

from typing import NamedTuple

import numpy as np

from marl.envs.active_pose import flight
from marl.envs.active_pose.foresight import foresight
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision.belief import Belief

OBSERVED_PILLARS = 3
# Columns of `own` and `teammates`,
BEARING, DISTANCE, HEIGHT = slice(0, 2), 2, 3
# of `own` alone,
CENTRE, TARGET_VELOCITY, PITCH = slice(5, 7), slice(7, 9), 14
# and of `people` and `pillars`.
PLACE, VELOCITY, RADIUS = slice(0, 2), slice(2, 4), 2


class Viewpoints(NamedTuple):
    """Each camera's coordinate frame, and which teammate or person each observed row describes."""

    origin: np.ndarray  # [E, 1, 1, 3]
    to_own: np.ndarray  # [E, C, 3, 3]
    teammates: np.ndarray  # [E, C, C - 1]
    people: np.ndarray  # [E, C, observed people]

    def of(self, points: np.ndarray) -> np.ndarray:
        """Transforms points `[E, P, 3]` into each camera's frame, giving `[E, C, P, 3]`."""
        return (points[:, None] - self.origin) @ self.to_own


def observe(belief: Belief, options: Options) -> tuple[dict[str, np.ndarray], Viewpoints]:
    """The observation and viewpoints. `own` is `[E, C, features]`, the sets `[E, C, count, features]`."""
    cameras, to_own = options.cameras, flight.level_axes(belief.angles[..., 1]).swapaxes(-1, -2) / 100
    viewpoints = Viewpoints(belief.places[:, None, :1] * [1, 1, 0], to_own, np.empty(0), np.empty(0))

    team = viewpoints.of(belief.positions)
    distance = np.hypot(team[..., :1], team[..., 1:2]) + 1e-6
    confidence = np.broadcast_to(belief.confidence.mean(-1)[:, None, :, None], distance.shape)
    team = np.concatenate([team[..., :2] / distance, distance, team[..., 2:], confidence], -1)
    # Order cameras as self first, then by bearing, so that each feature means the same to all of them.
    bearing = np.arctan2(team[..., 1], team[..., 0])
    bearing[:, range(cameras), range(cameras)] = -np.inf
    team = rows_of(team, order := bearing.argsort(-1))
    eye = team[:, :, :1, BEARING] * team[:, :, :1, DISTANCE, None]

    places, visible = viewpoints.of(belief.places)[..., :2], belief.visible[:, None]
    off_line = np.where(visible, _off_line(places, eye), np.inf)[..., 1:]
    nearest = 1 + off_line.argsort(-1)[..., : options.observed_people]
    chosen = np.concatenate([np.zeros_like(order[..., :1]), nearest], -1)  # the target first
    headings = rows_of(belief.velocities[:, None] @ to_own, chosen)[..., :2]
    boxes = _boxes(rows_of(belief.boxes, chosen), options)
    people = np.concatenate([rows_of(places, chosen), headings, boxes], -1)
    people[:, :, 1:] *= np.isfinite(np.take_along_axis(off_line, nearest - 1, -1))[..., None]

    centre = (-belief.positions[:, :, None] @ to_own)[:, :, 0, :2]  # lets the policy locate the walls
    own = [team[:, :, 0], centre, people[:, :, 0, 2:9]]
    if options.aim == "learned":
        own.append(np.radians(belief.angles[..., :1]))
    if options.action_smoothing:
        own.append(belief.commands)
    parts = {"own": np.concatenate(own, -1), "teammates": team[:, :, 1:], "people": people[:, :, 1:]}
    if options.pillars:
        pillars = viewpoints.of(np.array(options.pillars)[None])
        pillars = rows_of(pillars, _off_line(pillars[..., :2], eye).argsort(-1)[..., :OBSERVED_PILLARS])
        parts["pillars"] = pillars  # the third column is the radius
    if options.foresight:
        parts["foresight"] = foresight(belief, order[..., 1:], options)
    seen = {name: part.astype(np.float32) for name, part in parts.items()}
    return seen, viewpoints._replace(teammates=order[..., 1:], people=nearest)


def true_state(belief: Belief, joints: np.ndarray) -> np.ndarray:
    """The global state for the critic and the mixer: the true pose error, and the cameras' positions."""
    offsets = (belief.positions - joints.mean(1, keepdims=True)) / 100
    error = np.linalg.norm(belief.joints - joints, axis=-1).mean(1, keepdims=True)
    parts = [np.log1p(error), np.hypot(offsets[..., 0], offsets[..., 1]), offsets[..., 2]]
    return np.concatenate(parts, -1, dtype=np.float32)


def rows_of(table: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Gathers the rows `chosen` `[E, C, K]` from `table` `[E, C, P, F]`."""
    envs, cameras, count = table.shape[:3]
    starts = count * np.arange(envs * cameras).reshape(envs, cameras, 1)
    return table.reshape(-1, table.shape[-1]).take(starts + chosen, 0)


def _off_line(places: np.ndarray, eye: np.ndarray) -> np.ndarray:
    """The squared distance from the line between the target and the camera."""
    (x, y), (to_x, to_y) = np.moveaxis(places, -1, 0), np.moveaxis(eye, -1, 0)
    along = ((x * to_x + y * to_y) / (to_x**2 + to_y**2 + 1e-9)).clip(0, 1)
    return (x - along * to_x) ** 2 + (y - along * to_y) ** 2


def _boxes(boxes: np.ndarray, options: Options) -> np.ndarray:
    """Each box's centre, size, visibility, and overlap with the first box, which is the target's."""
    low, high, seen = boxes[..., :2], boxes[..., 2:4], boxes[..., 4:] > 0
    middles, sizes = seen * ((low + high) / 2 / options.resolution - 0.5), (high - low) / options.resolution
    return np.concatenate([middles, sizes, seen, overlaps(boxes)[..., None]], -1)


def overlaps(boxes: np.ndarray) -> np.ndarray:
    """For each of `boxes` `[..., P, 5]`, the fraction of the first box that it covers."""
    low, high = boxes[..., :2], boxes[..., 2:4]
    shared = np.maximum(np.minimum(high, high[..., :1, :]) - np.maximum(low, low[..., :1, :]), 0)
    areas = shared[..., 0] * shared[..., 1]
    return areas / (areas[..., :1] + 1)
