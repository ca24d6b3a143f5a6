"""Finds the best ring for active-pose's fixed cameras, on training seeds."""

import argparse
import itertools

import numpy as np
import torch

from marl.devices.context import Context, entered
from marl.envs.active_pose import ActivePose

ENVS = 8


def fixed_error(radius: float, height: float, steps: int) -> float:
    with entered(Context(num_envs=ENVS)):
        env = ActivePose(ring_radius=radius, ring_height=height)
    try:
        stay = env.baselines()["fixed"](env.reset(np.arange(ENVS), range(ENVS)))
        return float(np.mean([env.step(stay).metrics["mpjpe_mm"] for _ in range(steps)]))
    finally:
        env.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--radii", type=float, nargs="+", default=[200, 300, 350, 400, 500], help="cm")
    parser.add_argument("--heights", type=float, nargs="+", default=[200, 300], help="cm")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for radius, height in itertools.product(options.radii, options.heights):
        print(
            f"radius {radius:g}, height {height:g}: {fixed_error(radius, height, options.steps):.1f} mm",
            flush=True,
        )


if __name__ == "__main__":
    main()
