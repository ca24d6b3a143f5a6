"""Trains examples/drones.yaml through two vision models and on raw pixels, and scores each beside the expert.

    python benchmarks/drones.py OUT

It needs PyFlyt. A run that OUT already holds is not trained again.
"""

import json
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS, EPISODES = (1, 2, 3), 50
VIEWS = {
    "dinov2-small": [],
    "resnet-50": ["perception.model=hf:microsoft/resnet-50", "perception.layer=stages.1"],
    "pixels": ["perception=none"],
}


def marl(*words):
    command = [sys.executable, "-m", "marl", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def expert_return(seeds):
    example, total = runpy.run_path(EXAMPLES / "drones.py"), 0.0
    with closing(example["Drones"]()) as env:
        for seed in seeds:
            observations, infos = env.reset(seed=seed)
            while env.agents:
                observations, rewards, _, _, infos = env.step(example["expert"](observations, infos))
                total += np.mean(list(rewards.values()))
    return total / len(seeds)


def main(out):
    experts = {}  # by seed, since each has its own unseen episodes
    for view, overrides in VIEWS.items():
        for seed in SEEDS:
            if not (run := out / f"{view}-{seed}").exists():
                marl("train", EXAMPLES / "drones.yaml", *overrides, f"seed={seed}", "--out", run)
            last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
            scores = json.loads(marl("eval", run, "--episodes", EPISODES, "--json"))
            if seed not in experts:
                experts[seed] = expert_return([episode["seed"] for episode in scores["by_episode"]])
            policy, chance = scores["episode_return"], scores["baselines"]["random"]["episode_return"]
            print(
                f"{view}, seed {seed}: {policy:.2f}, {policy / experts[seed]:.0%} of the expert's "
                f"{experts[seed]:.2f}; random {chance:.2f}; {last['env_steps']:,} steps in "
                f"{last['seconds'] / 60:.1f} min",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
