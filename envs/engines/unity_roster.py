"""Gives Unity's agents, whose ids come and go, fixed seats in arenas, and pays them their groups' rewards."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from marl.envs.engines.game import Ending, Tick
from marl.envs.specs.spaces import MASK_KEY
from marl.errors import ConfigError


class Report(NamedTuple):
    """What one message says of an agent that ends its episode or asks for an action."""

    id: int
    behaviour: str
    group: int  # 0 for an agent that is in none
    reward: float  # since its last report, as is the next
    group_reward: float
    is_truncated: bool | None  # None if it asks
    observations: list[np.ndarray]
    mask: np.ndarray | None


@dataclass(eq=False)
class Squad:
    """One of Unity's groups, or an agent that is in none. Its agents are always in the same arena."""

    is_group: bool
    order: int  # its id in the game
    seats: list["Seat"] = field(default_factory=list)
    # By living agent, longest-serving first: the group's reward in this episode, as of its last report.
    totals: dict["Seat", float] = field(default_factory=dict)
    paid: float = 0.0  # of that reward
    departed: set["Seat"] = field(default_factory=set)

    def earnings(self, reports: Mapping["Seat", Report]) -> list[tuple["Seat", float]]:
        """Each reporting agent's own reward, and the group's for all who have played in this episode.

        Unity tells a living member the group's reward when that member next reports. Following one member
        counts it once. Those who have left are paid too, or dying for the team would lower the team's mean.
        """
        earned = [(seat, report.reward) for seat, report in reports.items()]
        for seat in self.totals.keys() & reports.keys():
            self.totals[seat] += reports[seat].group_reward
        leader, total = next(iter(self.totals.items()))
        if leader in reports:
            earned += [(seat, total - self.paid) for seat in self.departed.union(self.totals, reports)]
            self.paid = total
        for seat, report in reports.items():
            self.totals.setdefault(seat, self.paid or report.group_reward)  # one that has just joined
            if seat.occupant is None:
                del self.totals[seat]
                self.departed.add(seat)
        if not self.totals:
            self.clear()
        return earned

    def clear(self) -> None:
        """Ends its episode."""
        self.totals, self.paid, self.departed = {}, 0.0, set()
        for seat in self.seats:
            seat.occupant = None


@dataclass(eq=False)
class Seat:
    """A place for one agent of a behaviour."""

    behaviour: str
    squad: Squad
    occupant: int | None = None  # the id of the agent whose episode is under way
    arena: int = 0
    name: Hashable = ""


class Roster:
    """The seats of a game. It adds one for each new agent, until `close_seats`."""

    def __init__(self) -> None:
        self._squads: list[Squad] = []
        self._groups: dict[int, Squad] = {}  # by Unity's id, as is the next
        self._seats: dict[int, Seat] = {}  # each seat's latest agent
        self._is_closed = False

    def squads(self) -> list[Squad]:
        """The groups and then the lone agents, each in the order of their ids."""
        for squad in self._squads:
            squad.seats.sort(key=lambda seat: seat.behaviour)
        return sorted(self._squads, key=lambda squad: (not squad.is_group, squad.order))

    def close_seats(self) -> None:
        """Ends the survey. From now on, a new agent must take a free seat.

        Groups with the same behaviours get as many seats as the largest, since some may have been short of
        an agent all through the survey.
        """
        counts = {
            each: Counter(seat.behaviour for seat in each.seats) for each in self._squads if each.is_group
        }
        most = defaultdict[frozenset[str], Counter[str]](Counter)
        for own in counts.values():
            most[frozenset(own)] |= own
        for squad, own in counts.items():
            squad.seats += [Seat(name, squad) for name in (most[frozenset(own)] - own).elements()]
        self._is_closed, self._surveyed = True, (dict(self._groups), dict(self._seats))

    def clear(self, is_relaunched: bool) -> None:
        """Frees all seats. A new launch numbers its agents as the surveyed one did."""
        if is_relaunched:
            self._groups, self._seats = dict(self._surveyed[0]), dict(self._surveyed[1])
        for squad in self._squads:
            squad.clear()

    def ticks(self, reports: Sequence[Report]) -> dict[int, Tick]:
        """Sorts one message by arena. An id may both end and ask in it."""
        ticks, ended = defaultdict[int, Tick](Tick), dict[Seat, Report]()
        for report in reports:
            seat = self._seats.get(report.id)
            if report.is_truncated is not None and seat and seat.occupant == report.id:
                seat.occupant, ended[seat] = None, report
                ticks[seat.arena].ended[seat.name] = Ending(report.is_truncated, _observation(report))
        _pay(ended, ticks)
        asks = [report for report in reports if report.is_truncated is None]
        asks.sort(key=lambda each: (each.id not in self._seats, each.id))  # newcomers take what is left
        asking = {self._seat(report): report for report in asks}
        _pay({seat: report for seat, report in asking.items() if seat.squad.totals}, ticks)
        for seat, report in asking.items():
            seat.squad.totals.setdefault(seat, 0.0)
            ticks[seat.arena].asking[seat.name] = _observation(report)
            ticks[seat.arena].infos[seat.name] = {} if report.mask is None else {MASK_KEY: report.mask}
        return ticks

    def _seat(self, report: Report) -> Seat:
        seat = self._seats.get(report.id)
        if seat is None or seat.behaviour != report.behaviour:
            seat = self._free_seat(report) or self._new_seat(report)
            self._seats = {id: each for id, each in self._seats.items() if each is not seat}
            self._seats[report.id] = seat
            if report.group and self._groups.get(report.group) is not seat.squad:
                self._groups = {id: each for id, each in self._groups.items() if each is not seat.squad}
                self._groups[report.group] = seat.squad
        seat.occupant = report.id
        return seat

    def _free_seat(self, report: Report) -> Seat | None:
        if report.group in self._groups:
            squads = [self._groups[report.group]]
        else:  # a lone agent, or a group that the game has made anew
            squads = [
                squad
                for squad in self._squads
                if squad.is_group == bool(report.group) and all(seat.occupant is None for seat in squad.seats)
            ]
        free = (seat for squad in squads for seat in squad.seats if seat.occupant is None)
        return next((seat for seat in free if seat.behaviour == report.behaviour), None)

    def _new_seat(self, report: Report) -> Seat:
        if self._is_closed:
            raise ConfigError(
                f"The game now has more agents of {report.behaviour!r} at once than in its first steps. "
                "Raise env_config.survey_steps until they have all appeared by then."
            )
        if (squad := self._groups.get(report.group)) is None:
            self._squads.append(squad := Squad(bool(report.group), report.group or report.id))
        squad.seats.append(Seat(report.behaviour, squad))
        return squad.seats[-1]


def _pay(reports: Mapping[Seat, Report], ticks: Mapping[int, Tick]) -> None:
    """Adds the rewards in these reports, which are of episodes under way, to their arenas' ticks."""
    for squad in dict.fromkeys(seat.squad for seat in reports):
        rewards = ticks[squad.seats[0].arena].rewards
        for seat, reward in squad.earnings({seat: reports[seat] for seat in squad.seats if seat in reports}):
            rewards[seat.name] = rewards.get(seat.name, 0.0) + reward


def _observation(report: Report) -> dict[str, np.ndarray]:
    return {f"obs_{index}": each for index, each in enumerate(report.observations)}
