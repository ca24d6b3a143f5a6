"""Unreal's camera conventions: degrees; left-handed, X forward, Y right, Z up; horizontal field of view."""

import math

import numpy as np


def camera_axes(pitch: float, yaw: float, roll: float = 0.0) -> np.ndarray:
    """A camera's forward, right and up vectors, as rows."""
    pitch, yaw, roll = math.radians(pitch), math.radians(yaw), math.radians(roll)
    cp, cy, cr = math.cos(pitch), math.cos(yaw), math.cos(roll)
    sp, sy, sr = math.sin(pitch), math.sin(yaw), math.sin(roll)
    return np.array(
        [
            [cp * cy, cp * sy, sp],
            [sr * sp * cy - cr * sy, sr * sp * sy + cr * cy, -sr * cp],
            [-cr * sp * cy - sr * sy, sr * cy - cr * sp * sy, cr * cp],
        ]
    )


def focal_length(fov: float, width: int) -> float:
    """The focal length in pixels."""
    return width / 2 / math.tan(math.radians(fov) / 2)
