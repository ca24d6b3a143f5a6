"""Self-play's past policies, and the Elo ratings of all its players."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np

from marl.config.self_play import SelfPlay
from marl.errors import ConfigError
from marl.runs.results import Ratings
from marl.sampling.opponents import PastWeights, Weights
from marl.sampling.rollout import Episode

logger = logging.getLogger("marl")
ELO_STEP = 4.0
FEWEST_STEPS = 2000  # between two versions, by default
LEAST_WEIGHT = 0.01  # so that a beaten version is still met, and stays beaten
SCORE_EPISODES = 50  # about how many of the latest a mean score covers
SUSPECT_TIES = 100  # episodes that paid all groups alike, with none that did not


@dataclass
class Version:
    """A snapshot of every learning group's policy, with each group's rating and score."""

    weights: Weights
    ratings: dict[str, float]
    conceded: dict[str, float]  # the present policy's mean score against this version's other groups


class OpponentPool:
    """Keeps past versions, and offers each group those that still beat it (Vinyals et al. 2019)."""

    def __init__(self, settings: SelfPlay, groups: Sequence[str], seed: int | None) -> None:
        if len(groups) < 2:
            raise ConfigError(
                f"self_play needs two or more groups that learn, but there is only {groups[0]!r}. Part the "
                "agents into sides with `groups`."
            )
        self._settings, self._groups = settings, list(groups)
        self._rng = np.random.default_rng(None if seed is None else [seed, 4])
        self._versions: dict[int, Version] = {}  # by the env steps at which each was added
        self._ratings = dict.fromkeys(groups, 0.0)  # of the present policies
        self._squared_margins, self._margins, self._paid_ties = 0.0, 0, 0

    def offer(self, weights: Weights, env_steps: int) -> dict[str, PastWeights]:
        """Draws each group's next opponents. The present `weights` join the pool if a snapshot is due."""
        every = self._settings.snapshot_every or max(FEWEST_STEPS, env_steps // 20)
        # Until the first step, weights may yet be loaded.
        if not env_steps or env_steps >= max(self._versions, default=-math.inf) + every:
            self._add(weights, env_steps)
        offers, ids = {}, list(self._versions)
        for group in self._groups:
            chances = np.array([self._weight(id, group) for id in ids])
            id = ids[self._rng.choice(len(ids), p=chances / chances.sum())]
            others = {name: each for name, each in self._versions[id].weights.items() if name != group}
            offers[group] = PastWeights(id, others)
        return offers

    def record(self, episode: Episode) -> None:
        """Updates the ratings by a finished episode."""
        version = self._versions.get(next(iter(episode.past_groups.values()), -1))
        if episode.past_groups and version is None:  # it has left the pool since
            return
        theirs, changes = version.ratings if version else self._ratings, {}
        for group in [each for each in self._groups if each not in episode.past_groups]:
            others = [each for each in self._groups if each != group]
            returns = episode.group_returns
            score = self._score(returns[group] - fmean(returns[each] for each in others))
            lead = self._ratings[group] - fmean(theirs[each] for each in others)
            changes[group] = ELO_STEP * (score - 1 / (1 + 10 ** (-lead / 400)))
            if version:
                version.conceded[group] += (score - version.conceded[group]) / SCORE_EPISODES
                for each in others:
                    theirs[each] -= changes[group] / len(others)
        for group, change in changes.items():
            self._ratings[group] += change
        if not self._squared_margins and any(episode.group_returns.values()):
            self._paid_ties += 1
            if self._paid_ties == SUSPECT_TIES:
                logger.warning(
                    "self_play is for opponents, but all groups have earned the same in every episode. Their "
                    "ratings cannot move, so `best` means nothing. Leave self_play out, or set `groups`."
                )

    def summary(self) -> Ratings:
        """How far each group's policy is rated above its first, their mean, and the pool's size."""
        first = self._versions[min(self._versions)].ratings
        ratings = {group: rating - first[group] for group, rating in self._ratings.items()}
        return {"rating": fmean(ratings.values()), "ratings": ratings, "past_versions": len(self._versions)}

    def get_state(self) -> dict[str, Any]:
        """The versions, ratings and generator, as plain data for a checkpoint."""
        return {
            "versions": {str(id): asdict(version) for id, version in self._versions.items()},
            "ratings": dict(self._ratings),
            "margins": [self._squared_margins, self._margins],
            "random": self._rng.bit_generator.state,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continues from what `get_state` returned. With no state, or other groups, it starts afresh."""
        self._versions, self._ratings = {}, dict.fromkeys(self._groups, 0.0)
        if state and state["ratings"].keys() == self._ratings.keys():
            self._versions = {
                int(id): Version(each["weights"], dict(each["ratings"]), dict(each["conceded"]))
                for id, each in state["versions"].items()
            }
            self._ratings, self._rng.bit_generator.state = dict(state["ratings"]), state["random"]
            self._squared_margins, self._margins = state["margins"]

    def _add(self, weights: Weights, env_steps: int) -> None:
        self._versions[env_steps] = Version(weights, dict(self._ratings), dict.fromkeys(self._groups, 0.5))
        while len(self._versions) > self._settings.pool_size:
            _, *middle, _ = sorted(self._versions)  # the first anchors the ratings
            easiest = min(middle, key=lambda id: sum(self._weight(id, group) for group in self._groups))
            del self._versions[easiest]

    def _weight(self, id: int, group: str) -> float:
        return (1 - self._versions[id].conceded[group]) ** 2 + LEAST_WEIGHT

    def _score(self, margin: float) -> float:
        """From 0 for a loss to 1 for a win. A margin below the usual size counts as part of one."""
        self._squared_margins, self._margins = self._squared_margins + margin**2, self._margins + 1
        usual = math.sqrt(self._squared_margins / self._margins)
        return 0.5 + 0.5 * min(max(margin / usual, -1), 1) if usual else 0.5
