"""Trains examples/drones.yaml in several ways, and scores each beside the scripted expert and random play.

    python benchmarks/drones.py [PART ...] [--seeds 1 2 3] [--out runs/drones]

The parts are:
  dinov2  the file as it is
  resnet  through a second model
  pixels  with no pretrained model
  clone   behaviour cloning of 50 of the expert's episodes, with no env step

It needs PyFlyt. The same command goes on where it stopped.
"""

import runpy
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from kept_runs import recorded, trained
from parts import run_parts

EXAMPLE = Path(__file__).parents[1] / "examples/drones.yaml"
EPISODES = 50
WAYS = {
    "dinov2": [],
    "resnet": ["perception.model=hf:microsoft/resnet-50", "perception.layer=stages.1"],
    "pixels": ["perception=none"],
    "clone": ["algorithm=bc", "num_env_runners=0"],
}


def episode_return(env: Any, script: Callable[[dict, dict], dict], seed: int) -> float:
    (observations, infos), total = env.reset(seed=seed), 0.0
    while env.agents:
        observations, rewards, _, _, infos = env.step(script(observations, infos))
        total += np.mean(list(rewards.values()))
    return total


@cache
def baselines(seeds: tuple[int, ...]) -> list[float]:
    """The mean returns of the expert and of random legal actions, on these episodes."""
    example, random = runpy.run_path(str(EXAMPLE.with_suffix(".py"))), np.random.default_rng(0)

    def at_random(observations: dict, infos: dict) -> dict:
        return {
            agent: random.choice(seen["action_mask"].nonzero()[0]) for agent, seen in observations.items()
        }

    with closing(example["Drones"]()) as env:
        scripts = example["expert"], at_random
        return [np.mean([episode_return(env, script, seed) for seed in seeds]) for script in scripts]


def result(way: str, out: Path, seed: int) -> str:
    overrides = [*WAYS[way], f"final_evaluation_episodes={EPISODES}"]
    if way == "clone":
        demos = recorded(EXAMPLE, [f"seed={seed}", "num_env_runners=0"], "drones:expert", 50, out / "demos")
        overrides.append(f"input={demos}")
    run = trained(EXAMPLE, overrides, seed, out / way)
    policy, last = run.scores["episode_return"], run.metrics[-1]
    expert, chance = baselines(tuple(episode["seed"] for episode in run.scores["by_episode"]))
    return (
        f"{policy:.2f}, {policy / expert:.0%} of the expert's {expert:.2f}; random play {chance:.2f}; "
        f"{last['env_steps']:,} env steps in {run.minutes:.1f} minutes"
    )


if __name__ == "__main__":
    run_parts(__doc__, {way: partial(result, way) for way in WAYS}, "runs/drones")
