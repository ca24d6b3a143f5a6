"""From pixels in several views to points in space."""

import numpy as np

from marl.envs.active_pose.vision import FOV, HEIGHT, WIDTH
from marl.simulators.geometry import focal_length

FOCAL = focal_length(FOV, WIDTH)


def rays(pixels: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Unit directions `[..., P, 3]` through `pixels` `[..., P, 2]` of cameras with `axes` `[..., 3, 3]`."""
    local = np.empty((*pixels.shape[:-1], 3))
    local[..., 0], local[..., 1], local[..., 2] = (
        FOCAL,
        pixels[..., 0] - WIDTH / 2,
        HEIGHT / 2 - pixels[..., 1],
    )
    return (local / np.sqrt((local * local).sum(-1, keepdims=True))) @ axes


def triangulate(
    origins: np.ndarray, directions: np.ndarray, weights: np.ndarray, prior: np.ndarray, prior_weight: float
) -> np.ndarray:
    """Minimises `sum_c weight_c * distance(point, ray_c)^2 + prior_weight * |point - prior|^2`.

    Shapes: origins `[E, C, 3]`, directions `[E, C, P, 3]`, weights `[E, C, P]`, prior and result `[E, P, 3]`.
    A weak prior settles only what the views leave open: depth with one view, everything with none.
    """
    across = weights[..., None, None] * (np.eye(3) - directions[..., :, None] * directions[..., None, :])
    matrix = across.sum(1) + prior_weight * np.eye(3)
    pull = (across @ origins[:, :, None, :, None]).sum(1) + prior_weight * prior[..., None]
    return np.linalg.solve(matrix, pull)[..., 0]
