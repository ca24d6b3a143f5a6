"""Trains `godot-lookout`, and scores it beside random play and scripts that ignore the pictures.

    make lookout && python benchmarks/lookout.py [--seeds 1 2 3] [--out runs/lookout]

The same command goes on where it stopped.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

from kept_runs import MARL, trained
from parts import run_parts
from scipy.stats import sem

EPISODES = 100
STILL, LEFT, RIGHT = range(3)


def hold_still(observations: dict, infos: dict) -> dict:
    return {agent: {"pan": STILL} for agent in observations}


def sweep(observations: dict, infos: dict) -> dict:
    """The cameras turn in opposite directions."""
    return {agent: {"pan": turn} for agent, turn in zip(observations, (LEFT, RIGHT), strict=True)}


def summary(scores: dict[str, Any]) -> str:
    returns = [episode["episode_return"] for episode in scores["by_episode"]]
    return f"{scores['episode_return']:.1f} ± {sem(returns):.1f}"


def qmix(out: Path, seed: int) -> str:
    run = trained("godot-lookout", [], seed, out)
    words = ["eval", str(run.path), f"import_folders=[{Path(__file__).parent}]", f"--episodes={EPISODES}"]
    words += ["--json", "--baseline=lookout:hold_still", "--baseline=lookout:sweep"]
    scores = json.loads(subprocess.run([*MARL, *words], check=True, stdout=subprocess.PIPE).stdout)
    players, last = {"policy": scores} | scores["baselines"], run.metrics[-1]
    returns = "; ".join(f"{name} {summary(each)}" for name, each in players.items())
    return f"{returns}; {last['env_steps']:,} env steps in {run.minutes:.1f} minutes"


if __name__ == "__main__":
    run_parts(__doc__, {"qmix": qmix}, "runs/lookout")
