"""Evaluating the policy during and after training."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from marl.runs.results import Scores
from marl.sampling import evaluation
from marl.sampling.runner_pool import RunnerPool
from marl.training.deployment import Deployment
from marl.training.loop import EPISODES, STEPS, Loop


class Evaluator:
    """Plays the policy on unseen seeds, and chooses whether it acts greedily or samples there."""

    def __init__(self, deployment: Deployment, loop: Loop) -> None:
        self._pools, self._settings, self._loop = deployment.pools, deployment.settings, loop
        explore, is_stochastic = (
            self._settings.evaluation_config.explore,
            deployment.recipe.parts.actor.is_stochastic,
        )
        self.choice = evaluation.ActingChoice(explore, is_stochastic, self._settings.seed)

    @property
    def runners(self) -> RunnerPool:
        """The evaluation runners, or the training runners if there are none or all are lost."""
        training, *own = self._pools
        return own[0] if own and not own[0].is_stranded() else training

    def choose_acting(self, is_last: bool, episodes: int) -> bool:
        """Compares greedy play with sampling, on `episodes` or if that is due. Returns whether it chose."""
        steps, trained = self._loop.counts[STEPS], self._loop.counts[EPISODES]
        if episodes := episodes or self.choice.episodes_due(steps, trained, is_last):
            self.choice.choose(self._pools[0] if is_last else self.runners, episodes, steps, is_last)
        elif self.choice.saved is None:  # too few episodes have ended to compare, so it is due again at once
            self.choice.take("greedy", 0)
        else:
            return False
        return True

    def evaluate(self) -> tuple[Any, list[Mapping[str, object]]]:
        """The statistics of one evaluation, and what each runner's callbacks have logged during it."""
        settings = self._settings
        episodes = settings.evaluation_duration if settings.evaluation_duration_unit == "episodes" else 0
        seeds = evaluation.unseen_seeds(settings.seed, episodes, evaluation.SELECTION)
        summary, counts, logged = evaluation.evaluate(
            self.runners, seeds, settings.evaluation_duration - episodes
        )
        return {**summary, **counts}, logged

    def score(
        self, seeds: list[int], baselines: Literal["none", "own", "all"], scripts: Sequence[str] = ()
    ) -> Scores:
        """Scores the policy and the baselines. It may close the training envs, so call it last."""
        choice = self.choice
        return evaluation.compare(
            self._pools[0], seeds, baselines, choice.in_evaluation, choice.is_open, scripts
        )
