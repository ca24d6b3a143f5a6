"""Simulates a detector by adding noise and misses to the true boxes. Identities stay correct."""

import numpy as np

from marl.envs.active_pose.options import Options


def with_noise(boxes: np.ndarray, rngs: list[np.random.Generator], options: Options) -> np.ndarray:
    """`boxes` `[E, C, P, 5]` with the errors of `box_noise`, drawn by each env's own generator."""
    if not (noise := options.box_noise):
        return boxes
    normal = np.array([rng.standard_normal((*boxes.shape[1:3], 4)) for rng in rngs])
    uniform = np.array([rng.random(boxes.shape[1:3]) for rng in rngs])
    sizes = boxes[..., 2:4] - boxes[..., :2]
    edges = (boxes[..., :4] + noise.edges * np.tile(sizes, 2) * normal).clip(
        0, np.tile(options.resolution, 2)
    )
    found = (uniform >= noise.missed) & (sizes[..., 1] >= noise.smallest * options.resolution[1])
    found &= (edges[..., 2] > edges[..., 0]) & (edges[..., 3] > edges[..., 1])
    return np.concatenate([edges, boxes[..., 4:]], -1) * found[..., None]
