"""Spreading evaluation episodes over runners, and scoring them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np

from marl.runs.results import EpisodeSummary, Interval, RivalScore, Score, Scores
from marl.sampling.rollout import Episode, summarise
from marl.sampling.runner import Runner
from marl.sampling.runner_pool import RunnerPool
from marl.sampling.sampler import RANDOM


def unseen_seeds(seed: int | None, count: int) -> list[int]:
    """Seeds of episodes that are never trained on: training's are below 2**30."""
    first = 2**30 + int(np.random.default_rng(seed).integers(2**29))
    return list(range(first, first + count))


def evaluate(
    runners: RunnerPool, seeds: Sequence[int], timesteps: int
) -> tuple[EpisodeSummary, dict[str, int], list[Mapping[str, object]]]:
    """The statistics of an evaluation, its numbers of episodes and steps, and what each runner has logged."""

    def play(share: Sequence[int], runner: Runner) -> tuple[list[Episode], int, Mapping[str, object]]:
        return *runner.evaluate(share, steps_each), runner.get_metrics()

    steps_each = -(-timesteps // len(runners.ready()))
    results = runners.each(partial(play, ())) if timesteps else runners.map_seeds(play, seeds)
    episodes = [episode for played, _, _ in results for episode in played]
    counts = {"num_episodes": len(episodes), "num_env_steps_sampled": sum(steps for _, steps, _ in results)}
    return summarise(episodes), counts, [logged for _, _, logged in results]


def compare(runners: RunnerPool, seeds: Sequence[int], baselines: Literal["none", "own", "all"]) -> Scores:
    """Scores of the greedy policy and the env's `own` baselines, or random play too, on the same episodes.

    It may close the training envs, so it comes last.
    """

    def played(baseline: str | None, for_evaluation: bool = True) -> list[Episode]:
        shares = runners.map_seeds(lambda share, runner: runner.play(share, baseline, for_evaluation), seeds)
        return sorted((episode for share in shares for episode in share), key=lambda episode: episode.seed)

    stands_in = runners.each(lambda runner: runner.env.stand_in)[0]
    on_stand_in = played(None, for_evaluation=False) if stands_in else None
    policy = played(None)
    own = runners.each(lambda runner: runner.baselines())[0]
    names = {"none": [], "own": own, "all": [*own, RANDOM]}[baselines]
    rivals = {name: _beside(policy, played(name)) for name in names}
    scores: Scores = {"episodes": len(seeds), **_score(policy), "baselines": rivals}
    if on_stand_in:
        scores["stand_in"] = _beside(policy, on_stand_in)
    return scores


def paired_interval(differences: Sequence[float]) -> Interval:
    """Their mean, and Student's 95% interval for it."""
    from scipy.special import stdtrit  # slow to load

    count, mean = len(differences), float(np.mean(differences))
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    half = float(stdtrit(count - 1, 0.975) * np.std(differences, ddof=1) / count**0.5)
    return {"mean": mean, "low": mean - half, "high": mean + half}


def _score(episodes: list[Episode]) -> Score:
    summary = summarise(episodes)
    return {
        "episode_return": summary["episode_return_mean"],
        "group_returns": summary["module_episode_returns_mean"],
        "metrics": summary["metrics"],
        "by_episode": [_figures(episode) | {"seed": episode.seed} for episode in episodes],
    }


def _beside(policy: list[Episode], others: list[Episode]) -> RivalScore:
    """The score of `others`, and the policy's less theirs, episode by episode."""
    theirs, differences = {episode.seed: _figures(episode) for episode in others}, defaultdict(list)
    for episode in policy:
        for name, value in _figures(episode).items():
            if name in theirs.get(episode.seed, ()):
                differences[name].append(value - theirs[episode.seed][name])
    intervals = {name: paired_interval(each) for name, each in differences.items()}
    return {**_score(others), "policy_minus_this": intervals}


def _figures(episode: Episode) -> dict[str, float]:
    """An env's info may have a number of the same name as ours, which must not take its place."""
    own = {"episode_return": episode.team_return}
    return own | episode.metrics | own
