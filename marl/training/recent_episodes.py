"""The episodes that the training metrics cover."""

from collections import deque
from collections.abc import Sequence

from marl.sampling.rollout import Episode


class RecentEpisodes:
    """The latest whole rounds that hold `fewest` episodes, and the latest episode of every other env.

    A part of a round would cover only some runners and envs, whose returns may differ from the rest.
    """

    def __init__(self, fewest: int) -> None:
        self._fewest, self._count = fewest, 0
        self._rounds = deque[Sequence[Episode]]()
        self._latest: dict[tuple[int, int], Episode] = {}

    def add(self, episodes: Sequence[Episode]) -> None:
        """Adds the episodes that have ended in one round."""
        if not episodes:
            return
        self._rounds.append(episodes)
        self._count += len(episodes)
        self._latest |= {episode.env: episode for episode in episodes}
        while self._count - len(self._rounds[0]) >= self._fewest:
            self._count -= len(self._rounds.popleft())

    def episodes(self) -> list[Episode]:
        """The episodes that the metrics cover now."""
        recent = [episode for each in self._rounds for episode in each]
        covered = {episode.env for episode in recent}
        return [*(episode for env, episode in self._latest.items() if env not in covered), *recent]

    def clear(self) -> None:
        """Forgets all the episodes."""
        self._rounds.clear()
        self._latest.clear()
        self._count = 0
