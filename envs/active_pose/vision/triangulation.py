"""Camera projection, and triangulation of 3D points from several views."""

import numpy as np
from numba import njit

from marl.envs.active_pose.options import Options


def rays(pixels: np.ndarray, axes: np.ndarray, options: Options) -> np.ndarray:
    """Unit directions `[..., P, 3]` through `pixels` `[..., P, 2]` of cameras with `axes` `[..., 3, 3]`."""
    (width, height), local = options.resolution, np.empty((*pixels.shape[:-1], 3))
    local[..., 0] = options.focal
    local[..., 1] = pixels[..., 0] - width / 2
    local[..., 2] = height / 2 - pixels[..., 1]
    return (local / np.sqrt(np.einsum("...i,...i", local, local))[..., None]) @ axes


def in_view(points: np.ndarray, positions: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Transforms `points` `[E, P, 3]` into each camera's coordinates, giving `[E, C, P, 3]`."""
    return (points[:, None] - positions[:, :, None]) @ axes.swapaxes(-1, -2)


def project(viewed: np.ndarray, options: Options) -> np.ndarray:
    """Projects points in camera coordinates to pixels `[..., 2]`."""
    scale = options.focal / np.maximum(viewed[..., :1], 1)
    return np.divide(options.resolution, 2) + scale * viewed[..., 1:] * [1, -1]


@njit(cache=True)
def triangulate(
    origins: np.ndarray,
    directions: np.ndarray,
    weights: np.ndarray,
    prior: np.ndarray,
    prior_weight: float,
    subsets: np.ndarray,
    ransac_cm: float,
) -> np.ndarray:
    """Minimises `sum_c weight_c * distance(point, ray_c)^2 + prior_weight * |point - prior|^2`.

    It does so for each of S `subsets` of the cameras, given as bit masks. Shapes: origins `[E, C, 3]`,
    directions `[E, C, P, 3]`, weights `[E, C, P]`, prior `[E, P, 3]`, result `[E, S, P, 3]`. The weak prior
    decides only what the views leave open: depth with one view, everything with none.

    A nonzero `ransac_cm` is the RANSAC inlier threshold. All pairs of views are tried, as there are at most
    10.
    """
    envs, cameras, count = weights.shape
    points = np.empty((envs, len(subsets), count, 3))
    terms = np.empty((cameras + 1, 3, 4))  # each ray's normal equations, and last the prior's
    system = np.empty((3, 4))
    for env in range(envs):
        for index in range(count):
            ray, usable = directions[env, :, index], 0
            terms[:] = 0
            for camera in range(cameras):
                weight = weights[env, camera, index]
                if weight > 0:
                    usable |= 1 << camera
                    for i in range(3):
                        for j in range(3):
                            terms[camera, i, j] = weight * ((i == j) - ray[camera, i] * ray[camera, j])
                            terms[camera, i, 3] += terms[camera, i, j] * origins[env, camera, j]
            for i in range(3):
                terms[cameras, i, i], terms[cameras, i, 3] = prior_weight, prior_weight * prior[env, index, i]
            for place, subset in enumerate(subsets):
                point, members = points[env, place, index], subset & usable
                if ransac_cm:
                    members = _consensus(terms, members, origins[env], ray, ransac_cm, system, point)
                _solve(terms, members, system, point)
    return points


@njit(cache=True)
def _consensus(
    terms: np.ndarray,
    members: int,
    origins: np.ndarray,
    directions: np.ndarray,
    limit: float,
    system: np.ndarray,
    point: np.ndarray,
) -> int:
    best, least = members, np.inf
    for first in range(len(origins)):
        for second in range(first):
            pair = 1 << first | 1 << second
            if pair & members != pair:
                continue
            _solve(terms, pair, system, point)
            agreeing, cost = pair, 0.0
            for camera in range(len(origins)):
                if members >> camera & 1:
                    square, along = 0.0, 0.0
                    for i in range(3):
                        offset = point[i] - origins[camera, i]
                        square, along = square + offset**2, along + offset * directions[camera, i]
                    agreeing |= (square - along**2 < limit**2) << camera
                    cost += min(square - along**2, limit**2)
            if cost < least:
                best, least = agreeing, cost
    return best


@njit(cache=True)
def _solve(terms: np.ndarray, members: int, system: np.ndarray, point: np.ndarray) -> None:
    """Solves the `members`' normal equations into `point`. They are positive definite, so no pivoting."""
    for i in range(3):
        for j in range(4):
            system[i, j] = terms[-1, i, j]
            for camera in range(len(terms) - 1):
                system[i, j] += (members >> camera & 1) * terms[camera, i, j]
    for pivot in range(2):
        for i in range(pivot + 1, 3):
            factor = system[i, pivot] / system[pivot, pivot]
            for j in range(pivot, 4):
                system[i, j] -= factor * system[pivot, j]
    point[2] = system[2, 3] / system[2, 2]
    point[1] = (system[1, 3] - system[1, 2] * point[2]) / system[1, 1]
    point[0] = (system[0, 3] - system[0, 1] * point[1] - system[0, 2] * point[2]) / system[0, 0]
