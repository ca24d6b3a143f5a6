"""Spreading evaluation episodes over runners."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl.rllib.rollout import Episode, summarise
from marl.rllib.runner_group import RunnerGroup
from marl.rllib.sampler import RANDOM


def unseen_seeds(seed: int | None, count: int) -> list[int]:
    """Training seeds are below 2**30, so these episodes are never trained on."""
    first = 2**30 + int(np.random.default_rng(seed).integers(2**29))
    return list(range(first, first + count))


def evaluate(runners: RunnerGroup, seeds: Sequence[int], timesteps: int) -> tuple[dict[str, Any], list[Any]]:
    """RLlib's evaluation results, and the metrics of each runner's callbacks."""

    def judge(runner: Any, share: Sequence[int] = ()) -> tuple[list[Episode], int, Any]:
        return *runner.evaluate(share, steps_each), runner.get_metrics()

    steps_each = -(-timesteps // len(runners.ready()))
    answers = runners.foreach_env_runner(judge) if timesteps else runners.deal(judge, seeds)
    episodes = [episode for played, _, _ in answers for episode in played]
    counts = {"num_episodes": len(episodes), "num_env_steps_sampled": sum(steps for _, steps, _ in answers)}
    return summarise(episodes) | counts, [metrics for _, _, metrics in answers]


def compare(runners: RunnerGroup, seeds: Sequence[int], with_random: bool) -> dict[str, Any]:
    """The greedy policy and each baseline, on the same episodes."""

    def score(baseline: str | None) -> dict[str, Any]:
        played: list[list[Episode]] = runners.deal(lambda runner, share: runner.play(share, baseline), seeds)
        summary = summarise([episode for share in played for episode in share])
        return {
            "episode_return": summary["episode_return_mean"],
            "group_returns": summary["module_episode_returns_mean"],
            "metrics": summary["metrics"],
        }

    names = runners.foreach_env_runner(lambda runner: list(runner.env.baselines))[0] + [RANDOM] * with_random
    return {"episodes": len(seeds), **score(None), "baselines": {name: score(name) for name in names}}
