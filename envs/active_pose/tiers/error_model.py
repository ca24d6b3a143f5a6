"""Simulates a pose model's errors from how each joint is seen. It is fitted to the model's real errors."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numba import njit
from torch import nn

from marl.envs.active_pose import skeleton
from marl.envs.active_pose.features import overlaps
from marl.envs.active_pose.options import Options

FEATURES, WIDTH = 16, 32
BINS, KEPT = 48, 1024  # the number of difficulty bins, and of real errors stored in each


def describe(
    viewed: np.ndarray, hidden: np.ndarray, boxes: np.ndarray, pitch: np.ndarray, options: Options
) -> np.ndarray:
    """Each joint's features `[..., J, FEATURES]`, from true joints `[..., J, 3]` in camera coordinates."""
    lens, count = (options.focal, *map(float, options.resolution)), hidden.shape[-1]
    overlap = overlaps(boxes)[..., 1:].sum(-1)
    flat = viewed.reshape(-1, count, 3), hidden.reshape(-1, count), overlap.ravel(), np.radians(pitch).ravel()
    return _describe(*flat, skeleton.sides(options.joints), lens).reshape(*hidden.shape, FEATURES)


@dataclass
class ErrorModel:
    """A small network predicts each joint's difficulty, and a real error of that difficulty is sampled."""

    first: np.ndarray  # [FEATURES, WIDTH]
    first_bias: np.ndarray  # [J, WIDTH]: each joint has its own
    second: np.ndarray
    second_bias: np.ndarray
    last: np.ndarray
    edges: np.ndarray  # [BINS - 1]
    errors: np.ndarray  # [BINS, KEPT, 3]: x, y and predicted error, divided by exp(difficulty)

    @classmethod
    def fit(cls, features: np.ndarray, errors: np.ndarray) -> "ErrorModel":
        """A model fitted to `errors` `[V, J, 3]`, which are in cm across the ray."""
        weights = _regress(features, np.log(np.hypot(errors[..., 0], errors[..., 1]) + 1))
        model = cls(*weights, *np.empty((2, 0)))  # the bins come next
        difficulty = model._difficulty(features).ravel()
        scaled, rng = errors.reshape(-1, 3) / np.exp(difficulty)[:, None], np.random.default_rng(0)
        bins = np.array_split(difficulty.argsort(), BINS)
        model.edges = difficulty[[rows[0] for rows in bins[1:]]]
        model.errors = scaled[np.array([rng.choice(rows, KEPT, len(rows) < KEPT) for rows in bins])]
        return model

    def draw(self, features: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Samples errors `[..., J, 3]` in cm, using the random numbers `uniform` `[..., J]` in [0, 1)."""
        difficulty = self._difficulty(features)
        rows = self.edges.searchsorted(difficulty) * KEPT + (uniform * KEPT).astype(int)
        return self.errors.reshape(-1, 3).take(rows, 0) * np.exp(difficulty)[..., None]

    def _difficulty(self, features: np.ndarray) -> np.ndarray:
        hidden = (features.reshape(-1, FEATURES) @ self.first).reshape(-1, *self.first_bias.shape)
        hidden = np.maximum(hidden + self.first_bias, 0).reshape(-1, WIDTH) @ self.second
        return (np.maximum(hidden + self.second_bias, 0) @ self.last).reshape(features.shape[:-1])


def _regress(features: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
    inputs, targets = torch.from_numpy(features), torch.from_numpy(wanted).float()
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        first = nn.Linear(FEATURES, WIDTH, False)
        second = nn.Linear(WIDTH, WIDTH)
        last = nn.Linear(WIDTH, 1, False)
        bias = nn.Parameter(torch.zeros(features.shape[1], WIDTH))
        weights = [first.weight, bias, second.weight, second.bias, last.weight]
        optimizer, steps = torch.optim.Adam(weights), min(len(features) // 4, 3000)
        for step in range(steps):
            rows = torch.randint(len(features), (128,))
            found = last(second((first(inputs[rows]) + bias).relu()).relu())[..., 0]
            optimizer.zero_grad()
            nn.functional.mse_loss(found, targets[rows]).backward()
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / steps)
            optimizer.step()
    matrices = first.weight.T, bias, second.weight.T, second.bias, last.weight[0]
    return [each.detach().numpy().copy() for each in matrices]


@njit(cache=True, fastmath=True, error_model="numpy")
def _describe(
    viewed: np.ndarray,
    hidden: np.ndarray,
    overlap: np.ndarray,
    pitch: np.ndarray,
    sides: np.ndarray,
    lens: tuple[float, float, float],
) -> np.ndarray:
    (views, count), (focal, width, height) = hidden.shape, lens
    found = np.zeros((views, count, FEATURES), np.float32)
    slopes, middle, across = np.empty((count, 2)), np.empty(3), np.empty(3)
    for view in range(views):
        body, own = viewed[view], found[view]
        middle[:], across[:] = 0, 0
        covered = outside = top_covered = 0.0
        for joint in range(count):
            for axis in range(3):
                middle[axis] += body[joint, axis] / count
                across[axis] += body[joint, axis] * sides[joint]
            depth = max(body[joint, 0], 1.0)
            slopes[joint, 0], slopes[joint, 1] = body[joint, 1] / depth, body[joint, 2] / depth
            own[joint, 0] = hidden[view, joint]
            x, y = 2 * focal * abs(slopes[joint, 0]), 2 * focal * abs(slopes[joint, 1])
            own[joint, 1] = x > width or y > height
            covered, outside = covered + own[joint, 0] / count, outside + own[joint, 1] / count
        span = math.sqrt(across[0] ** 2 + across[1] ** 2 + across[2] ** 2) + 1e-6
        distance = max(middle[0], 30.0)
        for joint in range(count):
            top_covered += own[joint, 0] * (body[joint, 2] - middle[2]) / (20 * count)
        for joint in range(count):
            for other in range(count):
                dx, dy = slopes[joint, 0] - slopes[other, 0], slopes[joint, 1] - slopes[other, 1]
                apart = (dx**2 + dy**2) * distance**2
                in_front = body[other, 0] < body[joint, 0] - 8
                own[joint, 2] += in_front / (1 + apart / 100) ** 2  # its own body hides it
                own[joint, 3] += own[other, 0] / (1 + apart / 900) / 2  # its neighbours are hidden
            for axis in range(3):
                own[joint, 4 + axis] = (body[joint, axis] - middle[axis]) / 40
            own[joint, 7], own[joint, 8], own[joint, 9] = 2 * covered, 2 * outside, top_covered
            own[joint, 10], own[joint, 11] = across[0] / span, across[1] / span
            own[joint, 12], own[joint, 13] = 2 * math.log(distance / 250), 3 * pitch[view] + 2
            own[joint, 14], own[joint, 15] = min(overlap[view], 2.0), 2 * abs(middle[1]) / distance
    return found
