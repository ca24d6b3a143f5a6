"""Trains both sides of simple_tag by self-play, then sets each version against itself and earlier ones.

python benchmarks/simple_tag.py [--seed 1] [--steps 10000 50000 200000]
"""

import argparse
import subprocess
import sys
from pathlib import Path

from marl.experiments.matches import play_match
from marl.runs.checkpoint import Checkpoint

EXPERIMENT = Path(__file__).with_name("simple-tag.yaml")


def versions(run: Path, overrides: list[str], steps: list[int]) -> dict[int, Path]:
    """One run's checkpoints, by the steps at which it was stopped to save them."""
    found = {}
    for stop in steps:
        command = ["resume", run] if found else ["train", EXPERIMENT, *overrides, "--out", run]
        settings = [f"stop.env_steps={stop}", "keep_checkpoints=1000"]
        subprocess.run([sys.executable, "-m", "marl", *command, *settings], check=True, stdout=sys.stderr)
        found[stop] = Checkpoint(run).folder
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, nargs="+", default=[10_000, 50_000, 200_000])
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    run = options.out / f"simple-tag-{options.seed}"
    saved = versions(run, [f"seed={options.seed}", *options.set], options.steps)
    for own, checkpoint in saved.items():
        for other in (each for each in saved if each <= own):
            seats = play_match(checkpoint, str(saved[other]), [], options.episodes)["seats"]
            for group, seat in seats.items():
                returns = f"{seat['episode_return']:.1f}, and the others {seat['opponents_return']:.1f}"
                print(f"{group} of step {own:,} against step {other:,}: {returns}", flush=True)


if __name__ == "__main__":
    main()
