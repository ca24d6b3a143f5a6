"""Where env threads that call one model meet, so that one of them makes a single call for all."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from marl.perception import batches, crew
from marl.perception.batches import Call
from marl.perception.joining import Joiner

SHORTEST_WAIT_S, LONGEST_WAIT_S = 0.01, 0.05  # for one who is late, beyond what two calls would take
LONELY, ALOOF = 3, 100  # after so many waits in vain, so many calls do not wait


@dataclass
class _Visit:
    member: crew.Member
    kind: Hashable
    call: Call
    over: bool = False
    outputs: tuple[Any] | None = None  # None leaves the call to its own thread


class Meeting:
    def __init__(self, infer: Callable[[Call], Any], joiner: Joiner) -> None:
        self._infer, self._joiner = infer, joiner
        self._waiting: list[_Visit] = []
        self._leader: crew.Member | None = None
        self._free = threading.Condition(crew.lock)
        self._call_s, self._lonely = 0.0, 0

    def attend(self, member: crew.Member, call: Call) -> Any:
        visit = _Visit(member, batches.signature(call), call)
        with crew.lock:
            member.calls[self] += 1
            if batches.batch_size(call) and self._joiner.can_join(visit.kind):
                member.at_model = True
                self._waiting.append(visit)
                if not self._anyone_coming():
                    crew.changed.notify_all()
                while not visit.over and self._leader in crew.members:  # one that hangs leaves the crew
                    self._free.wait(1)
            else:
                visit.over = True
                crew.changed.notify_all()
            visits = [] if visit.over else self._gather(member)
        if visits:
            self._lead(visits, visit)
        return visit.outputs[0] if visit.outputs else self._infer(call)

    def _anyone_coming(self) -> bool:
        activity = self._waiting[-1].member.activity
        return any(member.is_coming(self, activity) for member in crew.members)

    def _gather(self, leader: crew.Member) -> list[_Visit]:
        self._leader = leader
        if self._lonely < LONELY:
            patience_s = min(max((time.monotonic() - leader.since) / 4, SHORTEST_WAIT_S), LONGEST_WAIT_S)
            complete = crew.changed.wait_for(lambda: not self._anyone_coming(), patience_s + 2 * self._call_s)
            # A lock in the env's own code can keep the others away.
            self._lonely = 0 if complete or len(self._waiting) > 1 else self._lonely + 1
        else:
            self._lonely = (self._lonely + 1) % (LONELY + ALOOF)
        visits, self._waiting = self._waiting, []
        return sorted(visits, key=lambda visit: visit.member.place)

    def _lead(self, visits: list[_Visit], own: _Visit) -> None:
        start = time.monotonic()
        try:
            for kind in dict.fromkeys(visit.kind for visit in visits):
                alike = [visit for visit in visits if visit.kind == kind]
                answers = self._joiner.join(kind, [visit.call for visit in alike]) or []
                for visit, outputs in zip(alike, answers, strict=False):
                    visit.outputs = (outputs,)
            if len(visits) == 1:  # still as the leader, so that those who come meanwhile are joined
                own.outputs = (self._infer(own.call),)
        finally:
            with crew.lock:
                self._leader = None if self._leader is own.member else self._leader
                self._call_s = min(time.monotonic() - start, LONGEST_WAIT_S)
                for visit in visits:
                    visit.over, visit.member.at_model = True, False
                self._free.notify_all()
