"""Turns a game's messages into episodes. Each arena is an env, though none can be reset or stepped alone."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from marl.envs.adapters.results import ByAgent, Outcome
from marl.envs.engines.game import Ending, Game, Parameters, Tick
from marl.envs.specs.spaces import EnvValue
from marl.errors import ConfigError


class News(NamedTuple):
    """The answers that one call has for a game's arenas, by arena. The others' answers come later."""

    starts: dict[int, Outcome]
    steps: dict[int, Outcome]
    dropped: list[int]  # these episodes are lost, through no fault


class Arena:
    """One arena's episode, and what has happened in it since its agents last acted."""

    def __init__(self, revives: bool, time_limit: int | None) -> None:
        self._revives, self._time_limit = revives, time_limit
        self.awaits_start = self.awaits_step = False  # which answer it owes
        self.is_abandoned = False  # marl has left the game's episode, which must play out before the next
        self.is_dropped = False
        self.asking: ByAgent = {}  # the observations that have had no action yet
        self.seen: dict[Hashable, EnvValue] = {}  # each agent's latest
        self._joined: set[Hashable] = set()
        self._finished: set[Hashable] = set()
        self._steps = 0  # of this episode
        self._last: Outcome | None = None  # of an episode that has ended
        self._clear()

    def request_start(self) -> None:
        """Asks for the first observations of the next episode that nobody has acted in."""
        self.awaits_start, self.awaits_step, self._last = True, False, None
        if self._steps:
            self.is_abandoned, self.asking = True, {}

    def act(self) -> None:
        """Notes that its agents' actions are on their way."""
        self.awaits_step, self.asking, self._steps = True, {}, self._steps + 1
        self._clear()

    def take(self, tick: Tick) -> None:
        """Takes in a message from the game."""
        self.seen |= tick.asking
        if self._joined:
            for agent, reward in tick.rewards.items():
                self._rewards[agent] = self._rewards.get(agent, 0.0) + reward
        self._infos |= tick.infos
        if tick.ended:
            self._finished.update(tick.ended)
            self._endings |= tick.ended
            if self._joined and self._finished >= self._joined:
                self._end(tick)
        if tick.asking:
            self._joined.update(tick.asking)
            if self._revives:
                self._finished.difference_update(tick.asking)
            if not self.is_abandoned:
                self.asking = tick.asking

    def start(self) -> Outcome | None:
        """The first outcome that it owes, if that has come."""
        if not (self.awaits_start and self.asking):
            return None
        self.awaits_start = False
        return Outcome(self.asking, self._infos)

    def step(self) -> Outcome | None:
        """The step's outcome that it owes, if that has come."""
        if not (self.awaits_step and (self._last or self.asking)):
            return None
        last, self._last, self.awaits_step = self._last, None, False
        if last:
            return last
        cut = {id: seen for id, seen in _truncated(self._endings).items() if id not in self.asking}
        return Outcome(self.asking, self._infos, self._rewards, cut=cut)

    def _end(self, tick: Tick) -> None:
        endings = self._endings
        if self._steps >= (self._time_limit or np.inf):
            endings = {id: each._replace(is_truncated=True) for id, each in endings.items()}
        if self.awaits_step and tick.is_void:
            self.awaits_step, self.is_dropped = False, True
        elif self.awaits_step:
            # With no last observation, the pool bootstraps a truncation from the one before.
            is_cut = any(endings[id].is_truncated for id in tick.ended)
            last = _truncated(endings) if is_cut else {}
            self._last = Outcome(last, self._infos, self._rewards, not is_cut, is_cut)
        self._joined, self._finished, self._steps, self.is_abandoned = set(), set(), 0, False
        self._clear()
        self._infos |= tick.infos  # they may hold the next episode's masks

    def _clear(self) -> None:
        self._rewards: dict[Hashable, float] = {}
        self._infos: dict[Hashable, dict[str, Any]] = {}
        self._endings: dict[Hashable, Ending] = {}


class Arenas:
    """The first `count` arenas of a game. A call runs the game until one of them needs an action."""

    def __init__(self, game: Game, count: int, time_limit: int | None) -> None:
        self._game, self._time_limit = game, time_limit
        self._arenas = [Arena(game.revives, time_limit) for _ in range(min(count, game.num_arenas))]
        self._parameters: Parameters | None = None  # until the game has been started

    def reset(
        self, places: Sequence[int], seeds: Sequence[int], options: Parameters | None, anew: bool
    ) -> News:
        """Asks for new episodes in these arenas. One that is in mid-episode sits that episode out.

        The whole game restarts with `anew`, for other `options`, or if all its arenas would sit out.
        """
        if max(places) >= len(self._arenas):
            raise ConfigError(
                f"This launch of the game has only {len(self._arenas)} arenas, fewer than the first."
            )
        for place in places:
            self._arenas[place].request_start()
        if anew or (options or {}) != self._parameters or all(each.is_abandoned for each in self._arenas):
            is_replacement = self._parameters is None and not anew  # just launched, with a new seed
            self._restart(None if is_replacement else seeds[0], options or {})
        return self._news()

    def step(self, actions: Mapping[int, ByAgent]) -> News:
        """Gives their actions to all the arenas that have asked, by arena."""
        for place in actions:
            self._arenas[place].act()
        self._take(self._game.step(actions))
        return self._news()

    def render(self, place: int) -> np.ndarray | None:
        """The arena's colour cameras side by side, or None if it has none."""
        seen, pictures = self._arenas[place].seen, []
        for agent, (observed, _) in self._game.spaces.items():
            for key, box in observed.items():
                if box.dtype == np.uint8 and box.shape:
                    picture = seen[agent][key] if agent in seen else np.zeros(box.shape, np.uint8)
                    pictures.append(picture[..., :3] if box.shape[2] >= 3 else picture[..., [0, 0, 0]])
        height = max(map(len, pictures), default=0)
        padded = [np.pad(each, ((0, height - len(each)), (0, 0), (0, 0))) for each in pictures]
        return np.concatenate(padded, 1) if padded else None

    def _restart(self, seed: int | None, parameters: Parameters) -> None:
        self._game.check_parameters(parameters)
        before, self._arenas = (
            self._arenas,
            [Arena(self._game.revives, self._time_limit) for _ in self._arenas],
        )
        for old, new in zip(before, self._arenas, strict=True):
            new.awaits_start, new.is_dropped = old.awaits_start, not old.awaits_start
        self._take(self._game.restart(seed, parameters))
        self._parameters = parameters

    def _take(self, ticks: Mapping[int, Tick]) -> None:
        for place, arena in enumerate(self._arenas):
            if tick := ticks.get(place):
                arena.take(tick)

    def _news(self) -> News:
        while not any(arena.asking for arena in self._arenas):
            self._take(self._game.step({}))
        news = News({}, {}, [])
        for place, arena in enumerate(self._arenas):
            if arena.is_dropped:
                arena.is_dropped = False
                news.dropped.append(place)
            elif outcome := arena.step():
                news.steps[place] = outcome
            elif outcome := arena.start():
                news.starts[place] = outcome
        return news


def _truncated(endings: Mapping[Hashable, Ending]) -> ByAgent:
    """The last observations of the agents that were truncated, where the engine has sent them."""
    return {id: seen for id, (is_cut, seen) in endings.items() if is_cut and seen is not None}
