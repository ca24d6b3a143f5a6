"""The greedy return on MPE spread after equal env steps: async beside lockstep.

python benchmarks/equal_steps.py [--algorithms qmix mappo] [--seeds 1 2 3] [--steps 20000]
"""

import argparse
import logging

from races.track import config_of, running_briefly


def greedy_return(name: str, sampling: str, seed: int, steps: int) -> float:
    config = config_of(
        name,
        env="mpe2.simple_spread_v4:parallel_env",
        layer_norm=True,
        sampling=sampling,
        env_stepping="threads" if sampling == "async" else "serial",
        num_envs_per_env_runner=8,
        evaluation_duration=160,
        seed=seed,
    )
    with running_briefly(config) as algorithm:
        while algorithm.env_steps < steps:
            algorithm.training_step()
        return algorithm.evaluate()["env_runners"]["episode_return_mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--algorithms", nargs="+", default=["qmix", "mappo"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in options.algorithms:
        for sampling in ("async", "lockstep"):
            returns = [greedy_return(name, sampling, seed, options.steps) for seed in options.seeds]
            print(name, sampling, *(f"{each:.2f}" for each in returns), flush=True)


if __name__ == "__main__":
    main()
