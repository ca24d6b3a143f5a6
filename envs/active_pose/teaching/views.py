"""Geometric features of a camera's view of the true scene. Lengths are in cm."""

import math

import numpy as np
from numba import njit

# Points around the target, along and across the line to the camera, where crowd density is sampled.
SPOTS = np.array(
    [(45.0 * (along - 2.5), 45.0 * across) for along in range(6) for across in (-1, 0, 1)], np.float32
)
SPOTS = SPOTS[np.hypot(*SPOTS.T) > 30].T.copy()
PER_JOINT, PER_VIEW = 6, 4 + SPOTS.shape[1]
FEET, NECK = np.float32(10), np.float32(155)  # the ends of a bystander's axis


@njit(cache=True, fastmath=True, error_model="numpy")
def describe_views(
    joints: np.ndarray, people: np.ndarray, pillars: np.ndarray, eyes: np.ndarray
) -> np.ndarray:
    """Features `[E, M, PER_JOINT * J + PER_VIEW]` of the views from `eyes` `[E, M, 3]`.

    `joints` `[E, J, 3]` belong to the target, the first of `people` `[E, P, 3]`. Each joint gets its position
    in the view's frame, and how near its ray passes to a person in front, a person behind, and a pillar.
    """
    (envs, views, _), count = eyes.shape, joints.shape[1]
    found = np.zeros((envs, views, PER_JOINT * count + PER_VIEW), np.float32)
    body, nearness = np.empty((3, count), np.float32), np.empty((3, count), np.float32)
    for env in range(envs):
        middle_x, middle_y = people[env, 0, 0], people[env, 0, 1]
        for view in range(views):
            x, y, height = eyes[env, view, 0] - middle_x, eyes[env, view, 1] - middle_y, eyes[env, view, 2]
            distance = math.sqrt(x * x + y * y) + 1e-3
            cos, sin, last = x / distance, y / distance, PER_JOINT * count
            for joint in range(count):
                x, y = joints[env, joint, 0] - middle_x, joints[env, joint, 1] - middle_y
                body[0, joint], body[1, joint] = x * cos + y * sin, y * cos - x * sin
                body[2, joint] = joints[env, joint, 2]
                nearness[0, joint] = nearness[1, joint] = nearness[2, joint] = 0
            for person in range(1, people.shape[1]):
                x, y = people[env, person, 0] - middle_x, people[env, person, 1] - middle_y
                along, across = np.float32(x * cos + y * sin), np.float32(y * cos - x * sin)
                if abs(across) < 110 and -250 < along < distance + 50:
                    for spot in range(SPOTS.shape[1]):
                        apart = (along - SPOTS[0, spot]) ** 2 + (across - SPOTS[1, spot]) ** 2
                        off = np.float32(1) + apart / np.float32(1600)
                        found[env, view, last + 4 + spot] += np.float32(2) / (off * off * off)
                    _pass_person(body, along, across, np.float32(distance), np.float32(height), nearness)
            for pillar in range(len(pillars)):
                x, y = pillars[pillar, 0] - middle_x, pillars[pillar, 1] - middle_y
                along, across, radius = x * cos + y * sin, y * cos - x * sin, pillars[pillar, 2]
                if 0 < along < distance and abs(across) < radius + 120:
                    for joint in range(count):
                        share = (distance - along) / distance
                        gap = (abs(across - share * body[1, joint]) - radius) / (6 + 24 * share)
                        nearness[2, joint] = max(nearness[2, joint], 1 - gap / math.sqrt(1 + gap * gap))
            for joint in range(count):
                at = PER_JOINT * joint
                found[env, view, at], found[env, view, at + 1] = body[0, joint] / 20, body[1, joint] / 20
                found[env, view, at + 2] = body[2, joint] / 50 - 2
                for kind in range(3):
                    found[env, view, at + 3 + kind] = nearness[kind, joint]
            found[env, view, last], found[env, view, last + 1] = distance / 100 - 2, height / 50 - 5
            found[env, view, last + 2] = 2 * math.log((distance**2 + (height - 100) ** 2) / 250**2)
            found[env, view, last + 3] = 3 * math.atan2(height - 100, distance) - 2
    return found


@njit(cache=True, inline="always")
def _pass_person(
    body: np.ndarray, along: float, across: float, distance: float, height: float, nearness: np.ndarray
) -> None:
    """Updates each joint's `nearness`, in front or behind, with how near its ray passes this person."""
    zero, one = np.float32(0), np.float32(1)
    for joint in range(body.shape[1]):
        x, y, z = along - body[0, joint], across - body[1, joint], body[2, joint]
        to_x, to_y, to_z = distance - body[0, joint], -body[1, joint], height - z
        level, toward = to_x * to_x + to_y * to_y + one, x * to_x + y * to_y
        rise = min(max(z + toward / level * to_z, FEET), NECK) - z
        share = min((toward + rise * to_z) / (level + to_z * to_z), one)
        gap = ((share * to_x - x) ** 2 + (share * to_y - y) ** 2 + (share * to_z - rise) ** 2) / np.float32(
            900
        )
        near = np.float32(2) / (one + gap * gap)
        nearness[0, joint] = max(nearness[0, joint], near if share > 0 else zero)
        nearness[1, joint] = max(nearness[1, joint], zero if share > 0 else near)
