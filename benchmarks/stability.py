"""Trains each algorithm on ten small games with its defaults, and prints how near to best play it stays.

    python benchmarks/stability.py [--algorithms qmix ...] [--games Cues ...] [--seeds 1 2 3] [--set ...]

A seed also picks the variant: with a clock in view or without, cut at the last step or ended. A figure is the
worst evaluation in a run's second half, as its shortfall from best play. Exits 1 if any is above 5%.
"""

import argparse
import logging
import sys
import time
from pathlib import Path

from races.track import running_briefly

import marl.algorithms
from marl.config.layers import parse_override

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import small_games

STEPS = {"qmix": 8000, "vdn": 8000, "dqn": 8000, "ppo": 20_000, "mappo": 20_000, "masac": 6000}
EVALUATIONS, EPISODES = 4, 40


def shortfall(algorithm, game, seed, steps, settings):
    variant = {"clock": bool(seed % 2), "cut": seed // 2 % 2 == 0}
    config = getattr(marl.algorithms, f"{algorithm.upper()}Config")().update_from_dict(
        {"env": game, "env_config": variant, "seed": seed, "num_envs_per_env_runner": 8}
        | {"evaluation_duration": EPISODES}
        | ({"recurrent": True, "gamma": 0.95} if game is small_games.LongRecall else {})
        | settings
    )
    returns = []
    with running_briefly(config) as trained:
        while trained.env_steps < steps:
            trained.train()
            if trained.env_steps >= steps / 2 * (1 + len(returns) / (EVALUATIONS - 1)):
                returns.append(trained.evaluate()["env_runners"]["episode_return_mean"])
    return (game.best - min(returns)) / abs(game.best)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--algorithms", nargs="+", default=list(STEPS))
    parser.add_argument("--games", nargs="+", default=[game.__name__ for game in small_games.GAMES])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 6))
    parser.add_argument("--steps", type=int, help="of each run, in place of its algorithm's own")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every run")
    options, worst = parser.parse_args(), 0
    settings = {key: value for each in options.set for key, value in parse_override(each).items()}
    logging.disable(logging.WARNING)
    for algorithm in options.algorithms:
        for game in (getattr(small_games, name) for name in options.games):
            if game.continuous and algorithm in ("qmix", "vdn", "dqn"):
                continue
            start = time.monotonic()
            steps = options.steps or STEPS[algorithm]
            figures = [shortfall(algorithm, game, seed, steps, settings) for seed in options.seeds]
            seconds, worst = (time.monotonic() - start) / len(figures), max(worst, *figures)
            shown = (f"{figure:6.1%}" for figure in figures)
            print(f"{algorithm:6}{game.__name__:11}", *shown, f"{seconds:4.0f} s a run", flush=True)
    sys.exit(worst > 0.05)


if __name__ == "__main__":
    main()
