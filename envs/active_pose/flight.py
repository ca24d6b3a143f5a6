"""Where cameras may fly, and how they move and aim. Centimetres and degrees."""

import itertools

import numpy as np

REACH = 650.0  # from the centre
LOWEST, HIGHEST = 90.0, 300.0
STRIDE = 30.0
MOVES = np.array(list(itertools.product([0, 1, -1], repeat=3)))  # forward, right, up; the first stays


def aim(positions: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The pitch and yaw `[..., 2]` that look from `positions` at `points`."""
    x, y, z = np.moveaxis(points - positions, -1, 0)
    return np.degrees(np.stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)], -1))


def level_axes(yaw: np.ndarray) -> np.ndarray:
    """Forward, right and up as rows `[..., 3, 3]`, for a camera that does not pitch."""
    axes = np.zeros((*yaw.shape, 3, 3))
    axes[..., 0, 0] = axes[..., 1, 1] = np.cos(np.radians(yaw))
    axes[..., 0, 1] = np.sin(np.radians(yaw))
    axes[..., 1, 0] = -axes[..., 0, 1]
    axes[..., 2, 2] = 1
    return axes


def fly(positions: np.ndarray, yaw: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """New positions after `moves` of -1, 0 or 1 along each camera's level axes."""
    moved = positions + STRIDE * (moves[..., None, :] @ level_axes(yaw))[..., 0, :]
    moved[..., :2] *= REACH / np.maximum(np.hypot(moved[..., :1], moved[..., 1:2]), REACH)
    moved[..., 2] = moved[..., 2].clip(LOWEST, HIGHEST)
    return moved


def ring(count: int, radius: float, height: float) -> np.ndarray:
    """Evenly spaced around the centre; two stand at right angles, since opposite views do not triangulate."""
    angles = np.arange(count) * (np.pi / 2 if count == 2 else 2 * np.pi / count)
    return np.stack([radius * np.cos(angles), radius * np.sin(angles), np.full(count, height)], -1)
