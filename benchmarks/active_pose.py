"""Tables on active pose in docs/results.md: every method at one budget, and the shipped policy.

    python benchmarks/active_pose.py methods [--steps 150000] [--seeds 0 1 2] [--episodes 8]
    python benchmarks/active_pose.py cameras [--episodes 8]
    python benchmarks/active_pose.py ship RUN

All scores are on pixels, and on the same unseen episodes. A result that is in the output folder is kept.
"""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from races.track import running_briefly

from marl.config.experiment import check_experiment, load_experiment
from marl.experiments.launching import algorithm_config
from marl.experiments.scoring import NO_TRAINING
from marl.runs import checkpoint
from marl.sampling import evaluation

PRESET = "active-pose-crowd"
SCORES = {
    "mpjpe_mm": 1,
    "pck_20": 100,
    "pck_50": 100,
    "lost_joints": 100,
    "near_person": 100,
    "near_camera": 100,
}
CTCR, DYNAMICS = ["env_config.ctcr=true", "individual_rewards=true"], ["env_config.world_dynamics=true"]
Scores = dict[str, Any]


def methods(steps: int) -> dict[str, list[str]]:
    """Overrides of the preset's first stage."""
    decay = [f"lr=[[0, 2.0e-3], [{steps}, 1.0e-4]]"]
    ppo = [
        *decay,
        f"entropy_coeff=[[0, 0.01], [{steps}, 0.001]]",
        "train_batch_size_per_learner=2048",
        "minibatch_size=256",
        "num_epochs=3",
    ]
    q = [
        *decay, "env_config.actions=discrete", "gamma=0.8", "td_lambda=0.5", "training_intensity=4",
        "train_batch_size_per_learner=128", f"epsilon=[[0, 1.0], [{steps // 2}, 0.05]]", "dueling=true",
        "target_network_update_freq=2000", "center_values=false", "weight_averaging=0",
        "advantage_learning=0", "correct_traces=false", "truncation_shrinkage=0",
    ]  # fmt: skip
    return {
        "QMIX": ["algorithm=qmix", "mixer_skip=false", *q],
        "DQN": ["algorithm=dqn", *q],
        "PPO": ["algorithm=ppo", *ppo],
        "MAPPO": ppo,
        "MAPPO, CTCR": ppo + CTCR,
        "MAPPO, world dynamics": ppo + DYNAMICS,
        "MAPPO, both": ppo + CTCR + DYNAMICS,
    }


def trained(overrides: list[str], steps: int, episodes: int) -> Scores:
    stage = load_experiment(PRESET).pretraining.to_json()
    config = algorithm_config(check_experiment(PRESET, stage, ["num_envs_per_env_runner=64", *overrides]))
    with running_briefly(config) as algorithm:
        start = time.monotonic()
        while algorithm.env_steps < steps:
            algorithm.train()
        spent = {"env_steps": algorithm.env_steps, "seconds": time.monotonic() - start}
        return (
            evaluation.compare(algorithm.env_runner_group.pool, evaluation.unseen_seeds(0, episodes), "none")
            | spent
        )


def shipped(overrides: list[str], episodes: int) -> Scores:
    config = algorithm_config(
        check_experiment(PRESET, load_experiment(PRESET).to_json() | NO_TRAINING, overrides)
    )
    with running_briefly(config) as algorithm:
        algorithm.restore_policy(PRESET)
        return evaluation.compare(
            algorithm.env_runner_group.pool, evaluation.unseen_seeds(0, episodes), "own"
        )


def kept(file: Path, measure: Callable[[], Scores]) -> Scores:
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


def row(name: str, runs: list[Scores], *more: str) -> None:
    means = [f"{unit * np.mean([run['metrics'][key] for run in runs]):.1f}" for key, unit in SCORES.items()]
    print("|", " | ".join([name, *means, *more]), "|", flush=True)


def against(runs: list[Scores], other: Scores) -> str:
    """The mean over the runs' policies, less the other's, episode by episode."""
    ours, theirs = (
        [[each["mpjpe_mm"] for each in run["by_episode"]] for run in side] for side in (runs, [other])
    )
    interval = evaluation.paired_interval(np.mean(ours, 0) - theirs[0])
    return f"{interval['mean']:+.1f} ± {interval['high'] - interval['mean']:.1f}"


def ship(run: Path) -> None:
    saved, folder = checkpoint.Checkpoint(run), checkpoint.SHIPPED / PRESET
    policy = saved.read("policy")
    shutil.rmtree(folder, ignore_errors=True)
    checkpoint.write(folder, saved.manifest, policy=policy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["methods", "cameras", "ship"])
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=150_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    given = parser.parse_args()
    if given.table == "ship":
        return ship(given.run)
    given.out.mkdir(parents=True, exist_ok=True)

    def with_cameras(count: int) -> Scores:
        measure = partial(shipped, [f"env_config.cameras={count}"], given.episodes)
        return kept(given.out / f"{count} cameras, {given.episodes} episodes.json", measure)

    if given.table == "cameras":
        for count in range(2, 6):
            scores = with_cameras(count)
            for name, each in scores["baselines"].items():
                row(f"{count}, {name}", [each], against([scores], each))
            row(f"{count}, policy", [scores])
        return None
    results = {name: [] for name in methods(given.steps)}
    for seed in given.seeds:
        for name, overrides in methods(given.steps).items():
            measure = partial(trained, [*overrides, f"seed={seed}"], given.steps, given.episodes)
            results[name].append(
                run := kept(
                    given.out / f"{name}, {given.steps} steps, seed {seed}, {given.episodes} episodes.json",
                    measure,
                )
            )
            print(
                f"{name}, seed {seed}: {run['metrics']['mpjpe_mm']:.1f} mm in {run['seconds']:.0f} s",
                flush=True,
            )
    baselines = with_cameras(3)["baselines"]
    for name, each in baselines.items():
        row(name, [each], "", against([each], baselines["formation"]))
    for name, runs in results.items():
        each_seed = ", ".join(f"{run['metrics']['mpjpe_mm']:.1f}" for run in runs)
        gap = np.mean(
            [run["stand_in"]["metrics"]["mpjpe_mm"] / run["metrics"]["mpjpe_mm"] - 1 for run in runs]
        )
        row(name, runs, each_seed, against(runs, baselines["formation"]), f"{gap:+.0%}")


if __name__ == "__main__":
    main()
