"""Spreading evaluation episodes over runners, and scoring them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from marl.rllib.runner_group import RunnerGroup
from marl.sampling.rollout import Episode, summarise
from marl.sampling.sampler import RANDOM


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


def compare(
    runners: RunnerGroup, seeds: Sequence[int], baselines: Literal["none", "own", "all"]
) -> dict[str, Any]:
    """The greedy policy and the env's `own` baselines, or random play too, on the same episodes.

    It may close the training envs, so it comes last.
    """

    def played(baseline: str | None, for_evaluation: bool = True) -> list[Episode]:
        shares = runners.deal(lambda runner, share: runner.play(share, baseline, for_evaluation), seeds)
        return sorted((episode for share in shares for episode in share), key=lambda episode: episode.seed)

    stands_in = runners.foreach_env_runner(lambda runner: runner.env.stand_in)[0]
    rehearsal = played(None, for_evaluation=False) if stands_in else None
    policy = played(None)
    names = runners.foreach_env_runner("baselines")[0] * (baselines != "none") + [RANDOM] * (
        baselines == "all"
    )
    scores = {
        "episodes": len(seeds),
        **_score(policy),
        "baselines": {name: _beside(policy, played(name)) for name in names},
    }
    return scores | ({"stand_in": _beside(policy, rehearsal)} if rehearsal else {})


def paired_interval(differences: Sequence[float]) -> dict[str, float | None]:
    """Their mean, and Student's 95% interval for it."""
    from scipy.special import stdtrit  # slow to load

    count, mean = len(differences), float(np.mean(differences))
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    half = float(stdtrit(count - 1, 0.975) * np.std(differences, ddof=1) / count**0.5)
    return {"mean": mean, "low": mean - half, "high": mean + half}


def _score(episodes: list[Episode]) -> dict[str, Any]:
    summary = summarise(episodes)
    return {
        "episode_return": summary["episode_return_mean"],
        "group_returns": summary["module_episode_returns_mean"],
        "metrics": summary["metrics"],
        "by_episode": [_figures(episode) | {"seed": episode.seed} for episode in episodes],
    }


def _beside(policy: list[Episode], others: list[Episode]) -> dict[str, Any]:
    """The score of `others`, and the policy's less theirs, episode by episode."""
    theirs, differences = {episode.seed: _figures(episode) for episode in others}, defaultdict(list)
    for episode in policy:
        for name, value in _figures(episode).items():
            if name in theirs.get(episode.seed, ()):
                differences[name].append(value - theirs[episode.seed][name])
    return _score(others) | {
        "policy_minus_this": {name: paired_interval(each) for name, each in differences.items()}
    }


def _figures(episode: Episode) -> dict[str, float]:
    """An env's info may have a number of the same name as ours, which must not take its place."""
    own = {"episode_return": episode.team_return}
    return own | episode.metrics | own
