"""Decodes a pose model's outputs into keypoints `[B, J, 2]`, as fractions of the crop, and scores."""

from collections.abc import Sequence

import numpy as np

from marl.envs.active_pose.vision.crops import intersection_over_union

Keypoints = tuple[np.ndarray, np.ndarray]
LEAST_PERSON_SCORE = 0.25  # Ultralytics' own default


def from_heatmaps(heatmaps: np.ndarray, size: Sequence[int], cells: str) -> Keypoints:
    """Decodes heatmaps `[B, J, h, w]`. `cells` is their convention: `centred`, `udp` or `msra`."""
    places, scores = peaks(heatmaps)
    sides, half_pixel = np.array(heatmaps.shape[:1:-1]), 0.5 / np.array(size)
    if cells == "msra":
        places = places - 0.5 / sides + half_pixel
    elif cells == "udp":
        places = (places * sides - 0.5) / (sides - 1) * (1 - 2 * half_pixel) + half_pixel
    return places, scores


def peaks(heatmaps: np.ndarray) -> Keypoints:
    """Each map's peak as fractions `[B, J, 2]` of its sides, and the peak's height `[B, J]`.

    A parabola through the logarithms of three cells finds a Gaussian's peak exactly.
    """
    height, width = heatmaps.shape[2:]
    flat = heatmaps.reshape(-1, height * width)
    maps, best = np.arange(len(flat)), flat.argmax(1)
    places = []
    for cell, side, stride in ((best % width, width, 1), (best // width, height, width)):
        step = np.where((cell > 0) & (cell < side - 1), stride, 0)
        before, top, after = (np.log(flat[maps, best + by].clip(1e-9)) for by in (-step, 0, step))
        offset = (after - before) / np.maximum(2 * (2 * top - before - after), 1e-9)
        places.append((cell + 0.5 + offset) / side)
    return np.stack(places, -1).reshape(*heatmaps.shape[:2], 2), flat[maps, best].reshape(heatmaps.shape[:2])


def from_bins(across: np.ndarray, down: np.ndarray, size: Sequence[int]) -> Keypoints:
    """Decodes SimCC (Li et al. 2022) outputs, `[B, J, bins]` per axis. Bin 0 is at the first pixel."""
    places = np.stack([each.argmax(-1) / each.shape[-1] for each in (across, down)], -1)
    return places + 0.5 / np.array(size), np.minimum(across.max(-1), down.max(-1))


def from_candidates(candidates: np.ndarray, joints: int, size: Sequence[int], boxes: np.ndarray) -> Keypoints:
    """Decodes YOLO-pose outputs, choosing the candidate that best matches the target's `boxes` `[B, 4]`.

    The highest score is not enough, since a crop may show other people. `candidates` is `[B, 5 + 3J,
    anchors]`, or `[B, N, 6 + 3J]` after non-maximum suppression. `boxes` are in crop pixels.
    """
    if candidates.shape[1] == 5 + 3 * joints:
        candidates = candidates.swapaxes(1, 2)
        corners = corners_of(candidates)
    else:
        corners = candidates[..., :4]
    sure = candidates[..., 4]
    fit = sure * (sure > LEAST_PERSON_SCORE) * intersection_over_union(corners, boxes[:, None]) ** 2
    found = candidates[np.arange(len(fit)), fit.argmax(1), -3 * joints :].reshape(-1, joints, 3)
    return found[..., :2] / size, found[..., 2] * (fit.max(1, keepdims=True) > 0)


def corners_of(boxes: np.ndarray) -> np.ndarray:
    """Converts boxes from centre, width and height to left, top, right and bottom."""
    middles, halves = boxes[..., :2], boxes[..., 2:4] / 2
    return np.concatenate([middles - halves, middles + halves], -1)
