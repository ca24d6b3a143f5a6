"""The team's reward, each camera's contribution to it, and the evaluation metrics."""

import functools
import math

import numpy as np

PCK_MM = (5, 20, 50, 150)


def accuracy(errors: np.ndarray) -> np.ndarray:
    """The mean over joints of 1 - 2e^2 / (e^2 + 100), for errors `[..., J]` in cm."""
    return (1 - 2 * errors**2 / (errors**2 + 100)).mean(-1)


def coalitions(cameras: int) -> np.ndarray:
    """Every subset of two or more cameras, as a bit mask. The last is the whole team."""
    return np.array([subset for subset in range(2**cameras) if subset.bit_count() > 1])


def ctcr(values: np.ndarray, cameras: int) -> np.ndarray:
    """The Collaborative Triangulation Contribution Reward (Ci et al. 2023): C times the Shapley value.

        phi_i = sum over S without i of |S|! (C - |S| - 1)! / C! * (v(S + i) - v(S))

    `values` `[..., S]` are those of `coalitions`; smaller subsets score 0. The result is `[..., C]`, and its
    mean is the whole team's value.
    """
    return cameras * values @ _shapley_weights(cameras)


def scores(errors: np.ndarray) -> dict[str, np.ndarray]:
    """Each env's MPJPE (mean joint error) and PCK (fraction correct), for errors `[E, J]` in cm."""
    return {"mpjpe_mm": 10 * errors.mean(1)} | {f"pck_{mm}": (10 * errors < mm).mean(1) for mm in PCK_MM}


@functools.cache
def _shapley_weights(cameras: int) -> np.ndarray:
    """Weights `[S, C]` that turn subsets' values into Shapley values: positive for members, else negative."""

    def weight(subset: int, camera: int) -> float:
        member = subset >> camera & 1
        return (1 if member else -1) / (cameras * math.comb(cameras - 1, subset.bit_count() - member))

    subsets = coalitions(cameras).tolist()
    return np.array([[weight(subset, camera) for camera in range(cameras)] for subset in subsets])
