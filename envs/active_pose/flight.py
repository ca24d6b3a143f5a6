"""How cameras move and turn, and where they may fly. Centimetres and degrees."""

import itertools

import numpy as np
from gymnasium import spaces

from marl.envs.active_pose.options import Options

CHOICES = np.array([0, 1, -1])  # moves along one axis; the first is to stay
MOVES = np.array(list(itertools.product(CHOICES, repeat=3)))  # forward, right, up
TURN = np.array([3.0, 5.0])  # the largest change of pitch and yaw per step
PITCHES = (-89.0, 45.0)
CLEARANCE = 20.0  # the least distance from a pillar
CAUTION = 10.0  # a margin on distance limits, since people's positions are estimates


class Controls:
    """Converts between actions and commands `[..., 3]` from -1 to 1. Learned aim adds pitch and yaw."""

    def __init__(self, options: Options) -> None:
        self._kind, self.axes = options.actions, 5 if options.aim == "learned" else 3
        self._places = 3 ** np.arange(self.axes)[::-1]
        self.space: spaces.Space = {
            "discrete": spaces.Discrete(3**self.axes),
            "factored": spaces.MultiDiscrete([3] * self.axes),
            "continuous": spaces.Box(-1, 1, (self.axes,)),
        }[self._kind]

    def commands(self, actions: np.ndarray) -> np.ndarray:
        """Decodes actions into commands."""
        if self._kind == "continuous":
            return np.clip(actions, -1, 1, dtype=float)
        return CHOICES[actions if self._kind == "factored" else actions[..., None] // self._places % 3] * 1.0

    def actions(self, commands: np.ndarray) -> np.ndarray:
        """Encodes commands as the nearest actions."""
        if self._kind == "continuous":
            return commands.clip(-1, 1).astype(np.float32)
        choices = commands.clip(-1, 1).round().astype(int) % 3
        return choices if self._kind == "factored" else choices @ self._places


def aim(positions: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The pitch and yaw `[..., 2]` that look from `positions` at `points`."""
    x, y, z = np.moveaxis(points - positions, -1, 0)
    return np.degrees(np.stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)], -1))


def turn(angles: np.ndarray, commands: np.ndarray) -> np.ndarray:
    """Pitch and yaw after a turn, within their limits."""
    pitch, yaw = np.moveaxis(angles + TURN * commands, -1, 0)
    return np.stack([pitch.clip(*PITCHES), (yaw + 180) % 360 - 180], -1)


def level_axes(yaw: np.ndarray) -> np.ndarray:
    """Forward, right and up as rows `[..., 3, 3]`, for a camera that does not pitch."""
    axes = np.zeros((*yaw.shape, 3, 3))
    axes[..., 0, 0] = axes[..., 1, 1] = np.cos(np.radians(yaw))
    axes[..., 0, 1] = np.sin(np.radians(yaw))
    axes[..., 1, 0] = -axes[..., 0, 1]
    axes[..., 2, 2] = 1
    return axes


def view_axes(angles: np.ndarray) -> np.ndarray:
    """Forward, right and up as rows `[..., 3, 3]`, for a pitch and a yaw `[..., 2]`."""
    forward, right, up = np.moveaxis(level_axes(angles[..., 1]), -2, 0)
    cos, sin = np.cos(np.radians(angles[..., :1])), np.sin(np.radians(angles[..., :1]))
    return np.stack([cos * forward + sin * up, right, cos * up - sin * forward], -2)


def fly(
    positions: np.ndarray, yaw: np.ndarray, moves: np.ndarray, people: np.ndarray, options: Options
) -> np.ndarray:
    """The cameras' new positions `[E, C, 3]`. `people` `[E, P, 3]` are the predicted body centres."""
    axes = level_axes(yaw)

    def moved_by(moves: np.ndarray) -> np.ndarray:
        return confine(positions + options.stride * np.einsum("...i,...ij->...j", moves, axes), options)

    moved = moved_by(moves)
    if not options.keep_distance:
        return moved
    for _ in range(2):  # avoiding one person may bring the camera near another
        push = _push(moved, people, options.person_distance)
        push += _push(moved, moved, options.camera_distance) / 2
        wanted = np.einsum("...j,...ij->...i", moved + push - positions, axes)
        moved = moved_by((wanted / options.stride).clip(-1, 1))
    return moved


def confine(positions: np.ndarray, options: Options) -> np.ndarray:
    """Moves `positions`, in place, out of pillars and into the flight envelope, and returns them."""
    level = positions[..., :2]
    for x, y, radius in options.pillars:
        away = level - (x, y + 1e-6)
        level += away * np.maximum((radius + CLEARANCE) / np.hypot(away[..., :1], away[..., 1:]) - 1, 0)
    level *= options.reach / np.maximum(np.hypot(level[..., :1], level[..., 1:]), options.reach)
    positions[..., 2] = positions[..., 2].clip(options.lowest, options.highest)
    return positions


def violations(positions: np.ndarray, people: np.ndarray, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """Two masks `[E, C]`: the cameras that are too near a person, and those too near a teammate."""
    apart = _offsets(positions, positions)[1] + np.diag(np.full(positions.shape[1], np.inf))
    to_people = _offsets(positions, people)[1]
    return to_people.min(-1) < options.person_distance, apart.min(-1) < options.camera_distance


def nearest(positions: np.ndarray, people: np.ndarray) -> np.ndarray:
    """The index of the person nearest to each camera, `[E, C]`."""
    return _offsets(positions, people)[1].argmin(-1)


def ring(options: Options) -> np.ndarray:
    """Evenly spaced starting positions. Two cameras are 90 degrees apart: opposite views are degenerate."""
    count, radius = options.cameras, options.ring_radius
    angles = np.arange(count) * (np.pi / 2 if count == 2 else 2 * np.pi / count)
    places = [radius * np.cos(angles), radius * np.sin(angles), np.full(count, options.ring_height)]
    return confine(np.stack(places, -1), options)


def _offsets(positions: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    offsets = positions[:, :, None] - others[:, None]
    return offsets, np.sqrt(np.einsum("...i,...i", offsets, offsets))


def _push(positions: np.ndarray, others: np.ndarray, limit: float) -> np.ndarray:
    offsets, distances = _offsets(positions, others)
    depth = np.maximum((limit + CAUTION if limit > 0 else 0) - distances, 0)
    return np.einsum("ecoi,eco->eci", offsets, depth / (distances + 1e-6))
