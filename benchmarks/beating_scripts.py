"""The first table on active pose in docs/results.md: learned cameras beside every script.

    python benchmarks/beating_scripts.py [PRESET:SEED,SEED ...] [--out runs/beating-scripts]

Each run is `marl train PRESET seed=SEED`. The same command goes on where it stopped.
"""

import argparse
from pathlib import Path

import numpy as np
from kept_runs import trained
from scipy.stats import sem

RUNS = [
    "active-pose-demo:0,1,2",
    "active-pose-taught:0,1,2",
    "active-pose-hall:0",
    "active-pose-noisy:0",
    "active-pose-demo-qmix:0",
]
SCRIPTS = ["fixed", "formation", "greedy"]


def scored(preset: str, seed: str, out: Path) -> dict[str, dict[str, np.ndarray]]:
    """Each player's metrics, by episode."""
    run = trained(preset, [], int(seed), out / preset)
    print(f"{preset}, seed {seed}: {run.minutes:.1f} minutes", flush=True)
    scores = run.scores
    return {
        name: {key: np.array([row[key] for row in each["by_episode"]]) for key in ("mpjpe_mm", "near_person")}
        for name, each in (scores["baselines"] | {"policy": scores}).items()
    }


def gain(errors: dict[str, np.ndarray], script: str) -> str:
    """How far the policy is below a script, in percent, with the standard error over paired episodes."""
    differences = 100 * (errors[script] - errors["policy"]) / errors[script].mean()
    return f"{differences.mean():.1f} ± {sem(differences):.1f}"


def row(preset: str, runs: list[dict[str, dict[str, np.ndarray]]]) -> str:
    by_seed = [{name: each["mpjpe_mm"] for name, each in run.items()} for run in runs]
    errors = {name: np.concatenate([each[name] for each in by_seed]) for name in [*SCRIPTS, "policy"]}
    best = min(SCRIPTS, key=lambda name: errors[name].mean())
    near = [100 * np.mean([run[name]["near_person"] for run in runs]) for name in ("policy", best)]
    cells = [f"{each.mean():.1f} ± {sem(each):.1f}" for each in errors.values()]
    cells += [
        gain(errors, best),
        ", ".join(gain(each, best) for each in by_seed),
        "{:.2f}, {:.2f}".format(*near),
    ]
    return f"| `{preset}` | {' | '.join(cells)} | `{best}` |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", default=RUNS)
    parser.add_argument("--out", type=Path, default=Path("runs/beating-scripts"))
    given = parser.parse_args()
    for preset, _, seeds in (each.partition(":") for each in given.runs):
        print(row(preset, [scored(preset, seed, given.out) for seed in seeds.split(",")]), flush=True)


if __name__ == "__main__":
    main()
