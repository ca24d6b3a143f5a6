"""From frames to boxes and crops. Pixel coordinates start at the top left corner of the frame."""

from typing import Any

import cv2
import numpy as np
from numba import njit

TOLERANCE = 3  # in each channel: a rendered mask may be a little off an object's colour


@njit(cache=True)
def is_color(pixels: Any, color: int) -> Any:
    """Whether a 0xRRGGBB pixel, or each of an array, is within TOLERANCE of `color`."""
    near = np.abs((pixels & 255) * 1.0 - (color & 255)) <= TOLERANCE
    for shift in (8, 16):
        near &= np.abs((pixels >> shift & 255) * 1.0 - (color >> shift & 255)) <= TOLERANCE
    return near


@njit(cache=True)
def find_boxes(mask: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Each person's left, top, right, bottom and pixel count; zeros for those out of sight.

    `mask` is uint32 `[H, W]`, and `colors` are 0xRRGGBB.
    """
    boxes = np.zeros((len(colors), 5))
    last, person = np.uint32(0), -1
    for row in range(mask.shape[0]):
        for column in range(mask.shape[1]):
            color = np.uint32(mask[row, column] & 0xFFFFFF)
            if color != last:
                last, person = color, -1
                for candidate in range(len(colors)):
                    if is_color(color, colors[candidate]):
                        person = candidate
            if person >= 0:
                if boxes[person, 4] == 0:
                    boxes[person, 0], boxes[person, 1] = column, row
                boxes[person, 0] = min(boxes[person, 0], column)
                boxes[person, 2] = max(boxes[person, 2], column + 1)
                boxes[person, 3] = row + 1
                boxes[person, 4] += 1
    return boxes


def cut_crop(
    frame: np.ndarray, box: np.ndarray, size: tuple[int, int], margin: float
) -> tuple[np.ndarray, tuple[float, float, float]]:
    """Crops around a box and resizes to `size`. Also returns the crop's left, top and height in the frame."""
    (left, top, right, bottom), aspect = box[:4].tolist(), size[0] / size[1]
    side = margin * max((right - left) / aspect, bottom - top, 10)
    x, y, scale = (left + right - side * aspect) / 2, (top + bottom - side) / 2, side / size[1]
    # OpenCV counts from the first pixel's centre.
    to_frame = np.array([[scale, 0, x + (scale - 1) / 2], [0, scale, y + (scale - 1) / 2]])
    return cv2.warpAffine(frame, to_frame, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP), (x, y, side)


def intersection_over_union(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The IoU of boxes whose first four values are left, top, right and bottom."""
    shared = np.minimum(boxes[..., 2:4], others[..., 2:4]) - np.maximum(boxes[..., :2], others[..., :2])
    both = np.maximum(shared, 0).prod(-1)
    first, second = ((each[..., 2:4] - each[..., :2]).prod(-1) for each in (boxes, others))
    return both / np.maximum(first + second - both, 1e-9)
