"""Computes occlusion by casting a few rays instead of rendering. Lengths are in cm."""

import math

import numpy as np
from numba import njit

from marl.binaries.crowd_sim.render import BONES

Vector = tuple[float, float, float]
ORIGIN = (0.0, 0.0, 0.0)
NECK = 1
FARTHEST = 1e5  # absent people are beyond this
BODY_REACH = 55.0  # from a body's upright axis to its farthest part
TRUNK = 15.0  # a body's radius when it occludes anyone but the target
FLESH = np.array([11.0, 5.0, *[6.5, 5.0, 4.5, 10.5, 8.0, 6.0] * 2])  # the body's radius at each joint


@njit(cache=True, fastmath=True, error_model="numpy")
def cast_rays(
    joints: np.ndarray, positions: np.ndarray, axes: np.ndarray, pillars: np.ndarray, lens: Vector
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes `[E, C, P, 5]` of each person's visible part, and the target's hidden joints `[E, C, J]`.

    `joints` is `[E, P, J, 3]`. `lens` is the focal length, width and height in pixels.
    """
    (envs, people, count, _), cameras, (focal, width, height) = joints.shape, positions.shape[1], lens
    boxes, hidden = np.zeros((envs, cameras, people, 5)), np.zeros((envs, cameras, count), np.bool_)
    blockers, flat = np.empty(people, np.int64), np.empty((people, 2))
    for env in range(envs):
        bodies = joints[env]
        for camera in range(cameras):
            eye, view = _from(ORIGIN, positions, env, camera), axes[env]
            forward = _from(ORIGIN, view, camera, 0)
            right = _from(ORIGIN, view, camera, 1)
            up = _from(ORIGIN, view, camera, 2)
            for person in range(people):
                flat[person, 0] = bodies[person, NECK, 0] - eye[0]
                flat[person, 1] = bodies[person, NECK, 1] - eye[1]
            for person in range(people):
                box, found = boxes[env, camera, person], -1
                for joint in range(count):
                    ray = _from(eye, bodies, person, joint)
                    depth = _along(ray, forward)
                    scale = focal / max(depth, 1.0)
                    x, y = width / 2 + scale * _along(ray, right), height / 2 - scale * _along(ray, up)
                    if not 5 <= depth < FARTHEST or not (0 <= x < width and 0 <= y < height):
                        continue
                    if found < 0:
                        found = _in_the_way(flat, person, blockers)
                    if (found or len(pillars)) and _is_hidden(
                        eye, ray, bodies, blockers[:found], pillars, person == 0
                    ):
                        hidden[env, camera, joint] |= person == 0
                        continue
                    if not box[4]:
                        box[0], box[1] = width, height
                    pad = scale * FLESH[joint]
                    box[0], box[1] = max(min(box[0], x - pad), 0), max(min(box[1], y - pad), 0)
                    box[2], box[3] = min(max(box[2], x + pad), width), min(max(box[3], y + pad), height)
                    box[4] += 1
    return boxes, hidden


@njit(cache=True, inline="always")
def _from(eye: Vector, points: np.ndarray, i: int, j: int) -> Vector:
    """`points[i, j] - eye` as a tuple, since a view of an array costs more than the arithmetic."""
    return points[i, j, 0] - eye[0], points[i, j, 1] - eye[1], points[i, j, 2] - eye[2]


@njit(cache=True, inline="always")
def _along(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@njit(cache=True, inline="always")
def _passes(x: float, y: float, to_x: float, to_y: float, radius: float) -> bool:
    """Whether the line along the floor from the camera to `to` comes within `radius` of (x, y)."""
    along = min(max((x * to_x + y * to_y) / (to_x**2 + to_y**2 + 1e-9), 0.0), 1.0)
    return (x - along * to_x) ** 2 + (y - along * to_y) ** 2 < radius**2


@njit(cache=True, inline="always")
def _in_the_way(flat: np.ndarray, person: int, blockers: np.ndarray) -> int:
    found, radius = 0, 2 * BODY_REACH if person == 0 else 3 * TRUNK
    for other in range(len(flat)):
        x, y = flat[other, 0], flat[other, 1]
        if other != person and _passes(x, y, flat[person, 0], flat[person, 1], radius):
            blockers[found], found = other, found + 1
    return found


@njit(cache=True, fastmath=True, error_model="numpy")
def _is_hidden(
    eye: Vector, ray: Vector, bodies: np.ndarray, blockers: np.ndarray, pillars: np.ndarray, exactly: bool
) -> bool:
    for index in range(len(pillars)):
        if _passes(pillars[index, 0] - eye[0], pillars[index, 1] - eye[1], ray[0], ray[1], pillars[index, 2]):
            return True
    for other in blockers:
        neck = _from(eye, bodies, other, NECK)
        if not exactly:
            if _gap(ray, neck, (neck[0], neck[1], TRUNK - eye[2])) < TRUNK:
                return True
        elif _passes(neck[0], neck[1], ray[0], ray[1], BODY_REACH):
            for bone in range(len(BONES)):
                start = _from(eye, bodies, other, int(BONES[bone, 0]))
                end = _from(eye, bodies, other, int(BONES[bone, 1]))
                if _gap(ray, start, end) < BONES[bone, 2]:
                    return True
    return False


@njit(cache=True, inline="always")
def _gap(ray: Vector, start: Vector, end: Vector) -> float:
    """The distance between the segments from 0 to `ray` and from `start` to `end`."""
    bone = (end[0] - start[0], end[1] - start[1], end[2] - start[2])
    rr, bb, rb = _along(ray, ray), _along(bone, bone) + 1e-9, _along(ray, bone)
    rs, bs = _along(ray, start), _along(bone, start)
    t = min(max((rb * rs - rr * bs) / (rr * bb - rb * rb + 1e-9), 0.0), 1.0)
    s = min(max((rs + t * rb) / rr, 0.0), 1.0)
    t = min(max((s * rb - bs) / bb, 0.0), 1.0)
    gap = (
        start[0] + t * bone[0] - s * ray[0],
        start[1] + t * bone[1] - s * ray[1],
        start[2] + t * bone[2] - s * ray[2],
    )
    return math.sqrt(_along(gap, gap))
