"""Spreading evaluation episodes over runners, and scoring them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Literal

import numpy as np

from marl import activity
from marl.devices.context import TRAINING_SEEDS
from marl.envs.vector.scripts import Script
from marl.runs.results import Acting, EpisodeSummary, Interval, RivalScore, Score, Scores
from marl.sampling.opponents import ScriptForLearners
from marl.sampling.rollout import Episode, as_scored, summarise
from marl.sampling.runner import Runner
from marl.sampling.runner_pool import RunnerPool
from marl.sampling.sampler import RANDOM

# Each use but training has a range of seeds above TRAINING_SEEDS: its start and its width.
REPORTED, SELECTION, CHOICE = (TRAINING_SEEDS, 2**29), (13 * 2**27, 2**26), (14 * 2**27, 2**26)
FEW_CHOICE_EPISODES, MOST_CHOICE_EPISODES = 10, 100


def unseen_seeds(seed: int | None, count: int, use: tuple[int, int] = REPORTED) -> list[int]:
    """Seeds of episodes that are never trained on.

    REPORTED seeds are never used to select a checkpoint, or to choose between greedy play and sampling.
    """
    first = use[0] + int(np.random.default_rng(seed).integers(use[1]))
    return list(range(first, first + count))


class ActingChoice:
    """Whether a policy is greedy or samples outside training. `explore` settles it, if that is given."""

    def __init__(self, explore: bool | None, is_stochastic: bool, seed: int | None) -> None:
        self.is_open, self._seed = explore is None and is_stochastic, seed
        self._explore, self._is_stochastic = explore, is_stochastic
        self.take(None, 0)

    def take(self, chosen: Acting | None, env_steps: int) -> None:
        """Goes on from a choice that was made after `env_steps`, or from none."""
        self._chosen, self._chosen_at = chosen, env_steps

    @property
    def in_evaluation(self) -> Acting:
        """How evaluation plays. Until the choice is made, the policy samples as it does in training."""
        return (self._chosen or "sampling") if self.is_open else "sampling" if self._explore else "greedy"

    @property
    def saved(self) -> Acting | None:
        """How a saved policy acts; None until that is chosen. Q-learning's never explores."""
        if self.is_open:
            return self._chosen
        return self.in_evaluation if self._is_stochastic else "greedy"

    def episodes_due(self, env_steps: int, trained_episodes: int, is_last: bool) -> int:
        """The episodes to play each way for a new choice, or 0. They stay a small share of training's."""
        is_stale = env_steps > self._chosen_at if is_last else env_steps >= 2 * self._chosen_at
        if not (self.is_open and (self._chosen is None or is_stale)):
            return 0
        count = min(
            max(trained_episodes // 20, FEW_CHOICE_EPISODES), MOST_CHOICE_EPISODES, trained_episodes // 4
        )
        return count if count > 1 else 0

    def episodes_offline(self, scored: int) -> int:
        """The same at the end of a run with no training episodes, which then plays `scored` for its score."""
        return min(scored, FEW_CHOICE_EPISODES) if self.is_open else 0

    def choose(self, runners: RunnerPool, episodes: int, env_steps: int, is_last: bool) -> None:
        """Samples from now on, if that beats greedy play on episodes that are not reported."""
        activity.begin(f"Playing {episodes} episodes greedily and {episodes} by sampling, to choose a way")
        seeds = unseen_seeds(self._seed or 0, episodes, CHOICE)
        shares = runners.map_seeds(lambda share, runner: runner.play_both_ways(share, is_last), seeds)
        # Scored together, so that a way in which every episode fails cannot win by ending them early.
        played = as_scored([episode for way in (0, 1) for share in shares for episode in share[way]])
        greedy, sampled = (
            sorted(each, key=attrgetter("seed")) for each in (played[:episodes], played[episodes:])
        )
        gains = [ours.team_return - theirs.team_return for ours, theirs in zip(sampled, greedy, strict=True)]
        self.take("sampling" if is_gain(gains) else "greedy", env_steps)


def evaluate(
    runners: RunnerPool, seeds: Sequence[int], timesteps: int
) -> tuple[EpisodeSummary, dict[str, int], list[Mapping[str, object]]]:
    """The statistics of an evaluation, its numbers of episodes and steps, and what each runner has logged."""

    def play(share: Sequence[int], runner: Runner) -> tuple[list[Episode], int, Mapping[str, object]]:
        return *runner.evaluate(share, steps_each), runner.get_metrics()

    activity.begin("Evaluating the policy")
    steps_each = -(-timesteps // len(runners.ready()))
    results = runners.each(partial(play, ())) if timesteps else runners.map_seeds(play, seeds)
    episodes = [episode for played, _, _ in results for episode in played]
    counts = {"num_episodes": len(episodes), "num_env_steps_sampled": sum(steps for _, steps, _ in results)}
    return summarise(episodes), counts, [logged for _, _, logged in results]


def compare(
    runners: RunnerPool,
    seeds: Sequence[int],
    baselines: Literal["none", "own", "all"],
    acting: Acting = "greedy",
    both_ways: bool = False,
    scripts: Sequence[str] = (),
) -> Scores:
    """Scores of the policy and the env's `own` baselines, or random play too, on the same episodes.

    `scripts` are further baselines, as `module:callable`. They need runners that were built for evaluation.
    This may close the training envs, so call it last.
    """

    def played(baseline: str | None, **how: bool) -> list[Episode]:
        player = baseline or ("the policy, acting the other way" if "other_way" in how else "the policy")
        activity.begin(f"Playing {len(seeds)} episodes with {player}")
        return _in_order(runners.map_seeds(lambda share, runner: runner.play(share, baseline, **how), seeds))

    def scripted(source: str, runner: Runner) -> list[Script]:
        return [ScriptForLearners(source, "--baseline", runner.env, runner.settings)]

    stands_in = runners.each(lambda runner: runner.env.stand_in)[0]
    on_stand_in = played(None, for_evaluation=False) if stands_in else None
    if scripts:  # so that one that cannot be imported is refused at once
        runners.each(lambda runner: len([scripted(each, runner) for each in scripts]))
    policy = played(None)
    own = runners.each(lambda runner: runner.baselines())[0]
    names = {"none": [], "own": own, "all": [*own, RANDOM]}[baselines]
    rivals = {name: _beside(policy, played(name)) for name in names}
    scores: Scores = {"episodes": len(seeds), "acting": acting, **score_of(policy), "baselines": rivals}
    if both_ways:
        scores["other_way"] = _beside(policy, played(None, other_way=True))
    for each in scripts:  # last, since they draw random numbers that would change the other scores
        rivals[each] = _beside(policy, play_scripts(runners, seeds, each, partial(scripted, each)))
    if on_stand_in:
        scores["stand_in"] = _beside(policy, on_stand_in)
    return scores


def play_scripts(
    runners: RunnerPool, seeds: Sequence[int], name: str, make: Callable[[Runner], Sequence[Script]]
) -> list[Episode]:
    """One episode a seed, in which the scripts that `make` gives act in place of the policy."""

    def play(share: list[int], runner: Runner) -> list[Episode]:
        envs, fixed = runner.env, runner.env.scripts
        envs.scripts = [*fixed, *make(runner)]
        try:
            return runner.play(share, RANDOM)
        finally:
            envs.scripts = fixed

    activity.begin(f"Playing {len(seeds)} episodes with {name}")
    return _in_order(runners.map_seeds(play, seeds))


def is_gain(differences: Sequence[float]) -> bool:
    """Whether their mean is above one standard error.

    A 95% test would miss a gain of ten times on a dozen episodes, where a few are far better than the rest.
    """
    count = len(differences)
    return count > 1 and bool(np.mean(differences) > np.std(differences, ddof=1) / count**0.5)


def paired_interval(differences: Sequence[float]) -> Interval:
    """Their mean, and Student's 95% interval for it."""
    from scipy.special import stdtrit  # slow to load

    count, mean = len(differences), float(np.mean(differences))
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    half = float(stdtrit(count - 1, 0.975) * np.std(differences, ddof=1) / count**0.5)
    return {"mean": mean, "low": mean - half, "high": mean + half}


def _in_order(shares: Iterable[list[Episode]]) -> list[Episode]:
    return sorted(as_scored([each for share in shares for each in share]), key=attrgetter("seed"))


def score_of(episodes: list[Episode]) -> Score:
    """The means of some episodes, and each one's own figures."""
    summary = summarise(episodes)
    return {
        "episode_return": summary["episode_return_mean"],
        "group_returns": summary["module_episode_returns_mean"],
        "metrics": summary["metrics"],
        "by_episode": [_figures(episode) | _marks(episode) for episode in episodes],
        "failed_episodes": summary["failed_episodes"],
        "cut_episodes": summary["cut_episodes"],
    }


def _marks(episode: Episode) -> dict[str, float]:
    flags = {"episode_failed": episode.has_failed, "episode_cut": episode.is_cut}
    return {"seed": episode.seed} | {name: 1 for name, flag in flags.items() if flag}


def _beside(policy: list[Episode], others: list[Episode]) -> RivalScore:
    """The score of `others`, and the policy's paired differences from it.

    Episodes in which the others failed are left out of the differences, which they would inflate.
    """
    theirs = {episode.seed: _figures(episode) for episode in others if not episode.has_failed}
    differences = defaultdict(list)
    for episode in policy:
        for name, value in _figures(episode).items():
            if name in theirs.get(episode.seed, ()):
                differences[name].append(value - theirs[episode.seed][name])
    intervals = {name: paired_interval(each) for name, each in differences.items()}
    return {**score_of(others), "policy_minus_this": intervals}


def _figures(episode: Episode) -> dict[str, float]:
    """The episode's return and metrics. A metric named `episode_return` does not replace the return."""
    own = {"episode_return": episode.team_return}
    return own | episode.metrics | own
