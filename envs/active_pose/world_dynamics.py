"""World-dynamics learning (Ci et al. 2023): auxiliary targets that predict the next step.

Apart from the reward, the targets are changes in the team's own estimates, in the camera's frame before the
step. They need nothing extra from the simulator.
"""

from collections.abc import Mapping

import numpy as np

from marl.envs.active_pose.features import Viewpoints, rows_of
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision.belief import Belief


def declare(options: Options) -> Mapping[str, Mapping[str, float]]:
    """The env's `auxiliary_targets`."""
    sizes = {"own": 5, "teammates": 3 * (options.cameras - 1), "reward": 1, "target": 2}
    others = 2 * min(options.observed_people, options.people - 1)
    people = {"people": {"size": others, "weight": 0.1}} if others else {}
    return {name: {"size": size} for name, size in sizes.items()} | people


def targets(
    before: Belief, after: Belief, viewpoints: Viewpoints, reward: np.ndarray
) -> dict[str, np.ndarray]:
    """Each target's values `[E, C, size]`, NaN for someone unseen. `reward` is `[E, C]`."""
    flown = (after.positions - before.positions)[:, None] @ viewpoints.to_own
    walked = ((after.places - before.places)[:, None] @ viewpoints.to_own)[..., :2]
    walked = np.where((before.visible & after.visible)[:, None, :, None], walked, np.nan)
    turned, own = (after.angles - before.angles + 180) % 360 - 180, range(reward.shape[1])
    found = {
        "own": np.concatenate([flown[:, own, own], turned], -1),
        "teammates": rows_of(flown, viewpoints.teammates),
        "reward": reward,
        "target": walked[:, :, 0],
        "people": rows_of(walked, viewpoints.people),
    }
    return {name: values.reshape(*reward.shape, -1) for name, values in found.items() if values.size}
