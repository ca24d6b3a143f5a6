"""The teacher: the counterfactual cost of every move, given people's true positions. Lengths are in cm."""

import numpy as np

from marl.envs.active_pose import flight
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.teaching.examples import directions, measure
from marl.envs.active_pose.teaching.view_model import ViewModel
from marl.envs.active_pose.teaching.views import describe_views
from marl.envs.active_pose.tiers.calibration import Calibrated

PROBES = np.concatenate([np.zeros((1, 3)), np.eye(3), -np.eye(3)])  # along a camera's level axes
PROBE_STRIDES = 5 / 6
DISCOUNT = 0.75  # a move's effect persists until the camera undoes it
CURVATURE_WEIGHT = 0.7
STEEPEST = 1.2  # the largest change in cost per stride
FULL_PENALTY = 10.0  # entering a person's safety margin by this much costs one `violation_penalty`
FAR_COST, FAR = 0.004, 380.0  # for each cm beyond FAR


def declare(options: Options) -> dict[str, dict[str, object]]:
    """The teacher's part of the env's `auxiliary_targets`."""
    size = len(flight.MOVES) if options.actions == "discrete" else flight.CHOICES.size * 3
    return {
        "slope": {"size": size, "loss": "cost", "discount": DISCOUNT},
        "curvature": {"size": size, "loss": "cost", "weight": CURVATURE_WEIGHT},
    }


class Teacher:
    """Scores moves by the log of the team's expected error, probing each camera along each axis."""

    def __init__(self, options: Options) -> None:
        self._options, self._pillars = options, np.array(options.pillars, float).reshape(-1, 3)
        name = f"teacher-of-{options.cameras}"
        self._model = Calibrated(ViewModel, name, options, lambda: ViewModel.fit(measure(options)))

    def targets(
        self,
        positions: np.ndarray,
        yaw: np.ndarray,
        moves: np.ndarray,
        joints: np.ndarray,
        people: np.ndarray,
    ) -> dict[str, np.ndarray]:
        """Each action's cost `[E, C, actions]`, after `moves` in the frame of `yaw` led to `positions`."""
        eyes = positions[:, :, None] + PROBE_STRIDES * self._options.stride * PROBES @ flight.level_axes(yaw)
        costs = self.costs(flight.confine(eyes, self._options), joints, people)
        here, onward, back = costs[..., :1], costs[..., 1:4], costs[..., 4:]
        slope = ((onward - back) / (2 * PROBE_STRIDES)).clip(-STEEPEST, STEEPEST)
        curvature = ((onward + back - 2 * here) / (2 * PROBE_STRIDES**2)).clip(0, STEEPEST)
        by_axis = {
            "slope": slope[..., None] * flight.CHOICES,
            "curvature": curvature[..., None] * (flight.CHOICES - moves[..., None]) ** 2,
        }
        if self._options.actions == "discrete":
            return {name: each[:, :, range(3), flight.MOVES % 3].sum(-1) for name, each in by_axis.items()}
        return {name: each.reshape(*yaw.shape, -1) for name, each in by_axis.items()}

    def costs(self, eyes: np.ndarray, joints: np.ndarray, people: np.ndarray) -> np.ndarray:
        """Costs `[E, C, M]` of moving one camera to each of `eyes` `[E, C, M, 3]`, the rest at index 0."""
        features = describe_views(joints, people, self._pillars, eyes.reshape(len(eyes), -1, 3))
        target = joints.mean(1)[:, None, None]
        errors = self._model.current().errors(features.reshape(*eyes.shape[:3], -1), directions(eyes, target))
        nearest = np.take_along_axis(people, flight.nearest(eyes[:, :, 0], people)[..., None], 1)
        gap, distance = (np.linalg.norm(eyes - each, axis=-1) for each in (nearest[:, :, None], target))
        too_near = np.maximum(self._options.person_distance + flight.CAUTION - gap, 0)
        penalty = self._options.violation_penalty * too_near / FULL_PENALTY
        # Where the target is hidden from every nearby place, only the last term leads back to it.
        return np.log(errors) + penalty + FAR_COST * np.maximum(distance - FAR, 0)
