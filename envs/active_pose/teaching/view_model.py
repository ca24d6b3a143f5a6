"""Predicts the 3D error of cameras at given positions. It is fitted to the pose model's real errors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

WIDTH = 128
LOG_SPREADS = (-2.0, 4.0)  # bounds on the log of a view's error in cm
UNSEEN_WEIGHT = 1 / 20.0**2  # a joint that no view finds is taken to be 20 cm off on each axis
MOST_UPDATES, TEAMS_PER_UPDATE = 7000, 128


class Examples(NamedTuple):
    """Training data: V steps of views from M cameras, and the errors of S teams of C of those cameras."""

    features: np.ndarray  # [V, M, F]
    directions: np.ndarray  # [V, M, 3], from the target
    view_errors: np.ndarray  # [V, M, J], in cm across the ray
    team_errors: np.ndarray  # [V, S, J], in cm
    teams: np.ndarray  # [S, C]


@dataclass
class ViewModel:
    """An MLP predicts each view's error per joint, and the covariance of triangulation combines the views."""

    first: np.ndarray
    first_bias: np.ndarray
    second: np.ndarray
    second_bias: np.ndarray
    last: np.ndarray
    last_bias: np.ndarray

    @classmethod
    def fit(cls, examples: Examples) -> "ViewModel":
        """Fits the model by maximum likelihood, taking the errors to be exponentially distributed."""
        features, directions, view_errors, team_errors = (torch.tensor(a).float() for a in examples[:4])
        teams, updates = torch.from_numpy(examples.teams), min(len(features), MOST_UPDATES)
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.manual_seed(0)
            sizes = (features.shape[-1], WIDTH), (WIDTH, WIDTH), (WIDTH, view_errors.shape[-1])
            weights = [each for size in sizes for each in nn.Linear(*size).parameters()]
            optimizer = torch.optim.AdamW(weights, weight_decay=0.1, fused=True)
            for update in range(updates):
                steps, team = (torch.randint(len(each), (TEAMS_PER_UPDATE,)) for each in (features, teams))
                views = steps[:, None], teams[team]
                logs = _log_spreads(weights, features[views])
                expected = _triangulated(logs, directions[views])
                loss = (team_errors[steps, team] / expected + expected.log()).mean()
                loss = loss + 0.3 * (view_errors[views] * (-logs).exp() + logs).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.param_groups[0]["lr"] = 6e-3 * (1 - update / updates)
                optimizer.step()
        return cls(*(each.detach().numpy() for each in weights))

    def errors(self, features: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Mean joint errors `[E, C, M]` with one camera at each of its M positions, and the rest at their
        first.

        `features` `[E, C, M, F]` describe the positions. `directions` `[E, C, M, 3]` point at them from the
        target.
        """
        with torch.inference_mode():
            logs = _log_spreads([*map(torch.from_numpy, vars(self).values())], torch.from_numpy(features))
            return _with_each_place((-2 * logs).exp().numpy(), directions.astype(np.float32))


def _log_spreads(weights: list[Tensor] | list[nn.Parameter], features: Tensor) -> Tensor:
    hidden = nn.functional.silu(nn.functional.linear(features, *weights[:2]), inplace=True)
    hidden = nn.functional.silu(nn.functional.linear(hidden, *weights[2:4]), inplace=True)
    return nn.functional.linear(hidden, *weights[4:]).clamp(*LOG_SPREADS)


def _triangulated(log_spreads: Tensor, directions: Tensor) -> Tensor:
    """Expected errors `[B, J]`: sqrt(trace(inverse(sum_c (I - d_c d_c^T) / spread_c^2)))."""
    across = (torch.eye(3) - directions[..., None] * directions[..., None, :]).flatten(-2)
    xx, xy, xz, _, yy, yz, _, _, zz = (across.mT @ (-2 * log_spreads).exp()).unbind(1)
    variance = _trace_of_inverse.py_func
    return variance(xx + UNSEEN_WEIGHT, yy + UNSEEN_WEIGHT, zz + UNSEEN_WEIGHT, xy, xz, yz).sqrt()


@njit(cache=True, inline="always")
def _trace_of_inverse(xx: float, yy: float, zz: float, xy: float, xz: float, yz: float) -> float:
    minor = yy * zz - yz * yz
    determinant = xx * minor - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    return (minor + xx * zz - xz * xz + xx * yy - xy * xy) / determinant


@njit(cache=True, fastmath=True, error_model="numpy")
def _with_each_place(weights: np.ndarray, directions: np.ndarray) -> np.ndarray:
    envs, cameras, places, joints = weights.shape
    found, sums = np.zeros((envs, cameras, places)), np.empty((6, joints))
    for env in range(envs):
        for moved in range(cameras):
            for place in range(places):
                sums[:3], sums[3:] = UNSEEN_WEIGHT, 0
                for camera in range(cameras):
                    at = place * (camera == moved)
                    x, y = directions[env, camera, at, 0], directions[env, camera, at, 1]
                    z = directions[env, camera, at, 2]
                    for entry, share in enumerate(
                        (y * y + z * z, x * x + z * z, x * x + y * y, -x * y, -x * z, -y * z)
                    ):
                        for joint in range(joints):
                            sums[entry, joint] += share * weights[env, camera, at, joint]
                total = 0.0
                for j in range(joints):
                    variance = _trace_of_inverse(
                        sums[0, j], sums[1, j], sums[2, j], sums[3, j], sums[4, j], sums[5, j]
                    )
                    total += np.sqrt(variance)
                found[env, moved, place] = total / joints
    return found
