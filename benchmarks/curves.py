"""Draws the learning curves of runs that suite.py made, beside random play and RLlib's own PPO.

    python benchmarks/suite.py spread --seeds 0
    python benchmarks/curves.py spread --stock --figure spread.png

RLlib's PPO gets the preset's env, steps, network and settings. Its curve is kept beside the runs.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import EngFormatter
from suite import OUT, row_of

import marl
from marl.config.experiment import Experiment
from marl.envs.registry import find_callable

SHARED = ("gamma", "lr", "lambda_", "clip_param", "grad_clip", "num_epochs", "minibatch_size")


def train_stock(experiment: Experiment) -> list[dict[str, Any]]:
    from ray.rllib.algorithms.ppo import PPOConfig

    ours: Any = experiment.settings
    config = (
        PPOConfig()
        .environment(ours.env, env_config=ours.env_config)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=ours.num_envs_per_env_runner)
        .training(train_batch_size_per_learner=ours.train_batch_size_per_learner)
        .training(entropy_coeff=ours.entropy_bonus(), **{key: getattr(ours, key) for key in SHARED})
        # RLlib does not normalise values, and its default clip would stop the critic from learning these.
        .training(vf_clip_param=float("inf"), use_kl_loss=False)
        .rl_module(model_config={"fcnet_hiddens": ours.network.fcnet_hiddens, "vf_share_layers": False})
        .reporting(metrics_num_episodes_for_smoothing=ours.metrics_num_episodes_for_smoothing)
        .debugging(seed=ours.seed)
    )
    agents = find_callable(ours.env, "env")(**ours.env_config).possible_agents
    groups = None if ours.share_weights else {agent: [agent] for agent in agents}
    algorithm = marl.stock_config(config, groups=groups).build_algo()
    rows, start, steps = [], time.monotonic(), 0
    try:
        while steps < (experiment.run.stop.env_steps or 0):
            sampled = algorithm.train()["env_runners"]
            steps = int(sampled["num_env_steps_sampled_lifetime"])
            # RLlib sums the return over the agents.
            earned = float(sampled["episode_return_mean"]) / len(agents)
            rows.append({"env_steps": steps, "episode_return": earned, "seconds": time.monotonic() - start})
    finally:
        algorithm.stop()
    return rows


def draw(axes: Any, file: Path, label: str, **style: Any) -> None:
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    axes.plot(
        [row["env_steps"] for row in rows], [row["episode_return"] for row in rows], label=label, **style
    )
    late = [row["episode_return"] for row in rows[-max(len(rows) // 10, 1) :]]
    print(f"{file}: return {sum(late) / len(late):.2f} over the last tenth, {rows[-1]['seconds']:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--stock", action="store_true", help="also train RLlib's own PPO")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, default=OUT, help="as for suite.py")
    parser.add_argument("--figure", type=Path, required=True)
    options = parser.parse_args()
    count = len(options.presets)
    figure, panels = plt.subplots(1, count, figsize=(4.5 * count, 3), squeeze=False, layout="constrained")
    for preset, axes in zip(options.presets, panels[0], strict=True):
        row = row_of(preset, "default", [], options.seeds, options.out)
        if not (runs := row.finished):
            parser.error(f"{options.out} has no run of {preset} with those seeds; make one with suite.py")
        experiment = runs[0].experiment
        for run in runs:
            label = f"marl {experiment.algorithm.upper()}" if run is runs[0] else ""
            draw(axes, run.path / "metrics.jsonl", label, color="C0")
        if options.stock:
            if not (file := options.out / f"{preset}-stock.jsonl").exists():
                file.write_text("".join(json.dumps(row) + "\n" for row in train_stock(experiment)))
            draw(axes, file, "RLlib's PPO", color="C1")
        if random := next(filter(None, (run.random_play for run in runs)), None):
            axes.axhline(random["episode_return"], label="random play", color="gray", linestyle="--")
        axes.set(title=preset, xlabel="env steps", ylabel="return while training")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend()
    figure.savefig(options.figure, dpi=100)


if __name__ == "__main__":
    main()
