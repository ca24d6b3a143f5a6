"""Gathers the steps of a pool of envs into episodes, and compresses those on a thread of its own."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marl.envs.adapters.results import ByAgent
from marl.envs.specs.encoding import Slots
from marl.envs.specs.groups import Team
from marl.envs.vector.pool import Transition
from marl.envs.vector.scripts import Script
from marl.errors import ConfigError
from marl.recordings.actions import ActionUnits
from marl.recordings.format import Codec, Columns, blank_columns

LONGEST_PIECE, PIECE_BYTES = 20_000, 2**27  # a longer episode is stored in pieces, to bound the memory
Row = tuple[Columns, int]  # the arrays of several envs, and one env's place in them


@dataclass
class _Piece:
    """The steps of an episode so far."""

    seen: list[Row]
    keeps_unfinished: bool
    first_step: int = 0
    results: list[Row] = field(default_factory=list)


class EpisodeTap:
    """Turns steps into a recording's messages. `team` is the env's own, with no preprocessing."""

    def __init__(self, team: Team) -> None:
        self._team, self._codec, self.units = team, Codec(team), ActionUnits(team)
        row_bytes = sum(each.nbytes for each in blank_columns(team, 1).values())
        self._longest = max(min(LONGEST_PIECE, PIECE_BYTES // row_bytes), 1)
        self._latest: dict[int, Row] = {}  # by env, as are the next two
        self._pieces: dict[int, _Piece] = {}
        self._scripted: dict[int, dict[int, np.ndarray]] = {}
        self._thread = ThreadPoolExecutor(1, "marl-recording")
        self._messages: deque[Future[bytes]] = deque()
        self._overdue = 0  # the messages that were not ready at the last `take`

    def see(self, step: Transition) -> None:
        """Keeps a copy of the observations of a reset or a step."""
        copied = {name: array.copy() for name, array in vars(step.obs_batch).items()}
        for row, env in enumerate(step.envs.tolist()):
            self._latest[env] = copied, row

    def begin(self, env: int, is_wanted: bool = True, keeps_unfinished: bool = True) -> None:
        """Starts an episode at the env's latest observations, and closes any that it had not finished."""
        self._abandon(env)
        self._scripted.pop(env, None)
        if is_wanted:
            self._pieces[env] = _Piece([self._latest[env]], keeps_unfinished)

    def override(self, env: int, slots: Slots, actions: ByAgent) -> None:
        """Notes actions, in the env's own form, that replace the policy's in the env's next step."""
        rows = {slots[agent]: self.units.flatten(slots[agent], action) for agent, action in actions.items()}
        self._scripted.setdefault(env, {}).update(rows)

    def add(self, step: Transition, actions: np.ndarray) -> None:
        """Adds a step that the policy's `actions` `[E, N, K]` led to. `see` has had its observations."""
        names = ("reward", "one_reward", "terminated", "truncated", "targets")
        results = {name: getattr(step, name).copy() for name in names} | {
            "action": self.units.to_env(actions)
        }
        is_over = (step.terminated | step.truncated).tolist()
        for row, env in enumerate(step.envs.tolist()):
            for slot, action in self._scripted.pop(env, {}).items():
                results["action"][row, slot] = action
            if piece := self._pieces.get(env):
                piece.seen.append(self._latest[env])
                piece.results.append((results, row))
                if is_over[row] or len(piece.results) == self._longest:
                    self._submit(self._pieces.pop(env))
                    if not is_over[row]:
                        first_step = piece.first_step + self._longest
                        self._pieces[env] = _Piece([self._latest[env]], piece.keeps_unfinished, first_step)

    def take(self, wait: bool = False) -> list[bytes]:
        """Removes the messages that are ready. It waits for those that the last call left, or for all."""
        due, taken = len(self._messages) if wait else self._overdue, list[bytes]()
        while self._messages and (len(taken) < due or self._messages[0].done()):
            taken.append(self._messages.popleft().result())
        self._overdue = len(self._messages)
        return taken

    def take_all(self) -> list[bytes]:
        """Closes the episodes under way, and removes every message."""
        for env in list(self._pieces):
            self._abandon(env)
        return self.take(wait=True)

    def watching(self, scripts: Sequence[Script]) -> list[Any]:
        """Scripts that play as these do, and whose actions are recorded."""
        return [_WatchedScript(each, self) for each in scripts]

    def close(self) -> None:
        """Ends its thread."""
        self._thread.shutdown(cancel_futures=True)

    def _abandon(self, env: int) -> None:
        if (piece := self._pieces.pop(env, None)) and piece.results and piece.keeps_unfinished:
            self._submit(piece)

    def _submit(self, piece: _Piece) -> None:
        self._messages.append(self._thread.submit(self._encode, piece))

    def _encode(self, piece: _Piece) -> bytes:
        episode = blank_columns(self._team, len(piece.seen))
        episode["step"] += piece.first_step + np.arange(len(piece.seen))
        for rows in (piece.seen, piece.results):
            for name in (name for name in rows[0][0] if episode[name].size):
                episode[name][: len(rows)] = [arrays[name][row] for arrays, row in rows]
        episode["action"][~episode["present"]] = 0
        return self._codec.encode(episode)


class _WatchedScript:
    """A Script that tells a tap its actions."""

    def __init__(self, script: Script, tap: EpisodeTap) -> None:
        self._script, self._tap, self.reset = script, tap, script.reset

    def act(self, env: int, slots: Slots, observations: ByAgent, infos: ByAgent) -> ByAgent:
        """The script's actions."""
        actions = self._script.act(env, slots, observations, infos)
        try:
            self._tap.override(env, slots, actions)
        except ValueError as error:
            raise ConfigError(f"{error} A script chose it, so it cannot be recorded.") from None
        return actions
