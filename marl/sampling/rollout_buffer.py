"""From the steps of a pool of envs, in order of time, to each group's stream of rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.groups import Group
from marl.sampling.batch import Batch, map_columns
from marl.sampling.rollout import Episode, Rollout

Columns = dict[str, np.ndarray]  # the whole team's, by name
LARGE_BYTES = 16_000  # of a step's array: above this, a second copy costs more than a call for each step


class RolloutBuffer:
    """Steps that wait to become a rollout. It keeps the arrays that it is given, so a step costs no copy."""

    def __init__(self, envs: int, seed: int) -> None:
        # A seam names the place between two fragments of an env. The seed tells it from other runners' envs.
        self._seams = np.arange(seed, seed + envs) + 1
        self._all_true = np.ones(envs, bool)
        self.clear()

    def clear(self) -> None:
        """Forgets all that it holds."""
        self._blocks: list[tuple[np.ndarray, Columns]] = []  # envs, and a row for each, in order of time
        self.steps = np.zeros(len(self._seams), int)  # by env
        self.is_open = np.zeros(len(self._seams), bool)  # by env: its last step needs a row after it
        self.episodes: list[Episode] = []  # those that have ended
        self.failed: list[Episode] = []  # those that a bad sample ended

    def append(self, envs: np.ndarray, versions: np.ndarray, columns: Columns) -> None:
        """Adds a step of these envs, whose actions the weights of `versions` chose."""
        own = np.s_[:] if len(envs) == len(self.steps) else envs  # a slice is quicker
        added = {"version": versions, "fresh": ~self.is_open[own], "acted": self._all_true[: len(envs)]}
        self._blocks.append((envs, columns | added))
        self.is_open[own] = ~columns["terminated"]
        self.steps[own] += 1

    def close(self, envs: np.ndarray, inputs: Columns) -> None:
        """Ends these envs' episodes with a row to bootstrap from. The columns that it lacks are zero."""
        self._blocks.append((envs, inputs))
        self.is_open[envs] = False

    def oldest_version(self) -> float:
        """The oldest version of the weights behind any step; infinite if there is none."""
        versions = [rows["version"][rows["acted"]].min() for _, rows in self._blocks if "acted" in rows]
        return min(versions, default=math.inf)

    def take(self, inputs: Columns, steps: int, up_to_version: int) -> Columns:
        """Removes the first `steps`, and all steps of the weights `up_to_version`. Empty if there are none.

        Returns their rows env by env, each env's followed by one to bootstrap from. `inputs` has every env's
        present row, which serves where no later one is stored.
        """
        if not self.steps.any():
            return {}
        blocks = [*self._blocks, (np.arange(len(self.steps)), inputs)]
        envs = np.concatenate([envs for envs, _ in blocks])
        marks = _gathered(blocks, np.arange(len(envs)), ["acted", "version"])
        taken = marks["acted"] & ((np.cumsum(marks["acted"]) <= steps) | (marks["version"] <= up_to_version))
        if not taken.any():
            return {}
        by_env = np.argsort(envs, kind="stable")

        def with_next_rows(chosen: np.ndarray) -> np.ndarray:
            return by_env[chosen[by_env] | np.roll(chosen[by_env], 1)]

        rows = _gathered(blocks, places := with_next_rows(taken))
        for name in ("acted", "reward", "team_rewards", "terminated", "truncated"):
            rows[name][~taken[places]] = 0  # a row to bootstrap from may be a step that stays here
        self._mark_seams(rows, envs[places])
        left = np.sort(with_next_rows(marks["acted"] & ~taken))
        left = left[left < len(envs) - len(self.steps)]
        self._blocks = [(envs[left], _gathered(blocks, left))] if len(left) else []
        self.steps -= np.bincount(envs[taken], minlength=len(self.steps))
        return rows

    def _mark_seams(self, rows: Columns, envs: np.ndarray) -> None:
        own, first, counts = np.unique(envs, return_index=True, return_counts=True)
        rows["seam"] = seam = np.zeros(len(envs), int)
        seam[first] = np.where(rows["fresh"][first], 0, -self._seams[own])
        self._seams[own] += 2**31
        seam[first + counts - 1], rows["fresh"][first] = self._seams[own], True


def _gathered(
    blocks: list[tuple[np.ndarray, Columns]], places: np.ndarray, names: Sequence[str] = ()
) -> Columns:
    """The rows at these places among all the blocks' rows, with the named columns or with all."""
    example, rows = max((columns for _, columns in blocks), key=len), {}
    targets = np.full(sum(len(envs) for envs, _ in blocks), len(places))  # the others go to a spare row
    targets[places] = np.arange(len(places))
    for name in names or example:
        like = example[name]
        if 0 < like.nbytes <= LARGE_BYTES:
            parts = [
                columns[name] if name in columns else np.zeros((len(envs), *like.shape[1:]), like.dtype)
                for envs, columns in blocks
            ]
            rows[name] = np.concatenate(parts)[places]
            continue
        column, stop = np.zeros((len(places) + 1, *like.shape[1:]), like.dtype), 0
        for envs, columns in blocks if like.size else []:
            start, stop = stop, stop + len(envs)
            if name in columns:
                column[targets[start:stop]] = columns[name]
        rows[name] = column[:-1]
    return rows


def group_stream(
    rows: Columns, group: Group, team_reward: np.ndarray | None, memory_size: int
) -> Batch[np.ndarray]:
    """One group's part of the rows. Without a `team_reward` `[R]`, each agent has its own reward and ends."""
    own = group.index
    seen = ObsBatch(**{name: rows[name] for name in ObsBatch.__dataclass_fields__}).of(group)
    cut = rows["cut"][:, own]
    if team_reward is not None:  # a team goes on while any member does
        cut = cut & ~seen["present"].any(1, keepdims=True)
    present = seen["present"] | cut
    remains = np.roll(present, -1, 0)
    if team_reward is not None:
        cut, remains = np.any(cut, axis=1, keepdims=True), np.any(remains, axis=1, keepdims=True)
    action, waited = rows["action"][:, own, : group.action_width], rows["waited"][:, own] * ~present
    if waited.any():
        action = np.where(waited[..., None] > 0, rows["last_action"][:, own, : group.action_width], action)
    stream: Batch[np.ndarray] = {
        "obs": seen["obs"],
        "pixels": seen["pixels"],
        "present": present,
        "action_mask": seen["action_mask"],
        "acted": rows["acted"][:, None] & ~cut,
        # Whoever is gone when an episode is truncated has nothing to bootstrap from.
        "terminated": rows["terminated"][:, None] | (rows["truncated"][:, None] & ~remains),
        "reward": rows["reward"][:, own] if team_reward is None else team_reward[:, None],
        "action": action.astype(np.int64, copy=False) if group.is_discrete else action,
        "log_prob": rows["log_prob"][:, own],
        "memory": rows["memory"][:, own, :memory_size],
        "state": rows["state"],
        "state_pixels": rows["state_pixels"],
        "fresh": rows["fresh"],
        "waited": waited,
        "seam": rows["seam"],
    }
    if group.targets:
        stream["targets"] = rows["targets"][:, own]
    prefix = f"{group.name}/"  # of the columns that the group's policy has added
    added = {name.removeprefix(prefix): rows[name] for name in rows if name.startswith(prefix)}
    return cast("Batch[np.ndarray]", stream | added)


def stitched(parts: Sequence[Rollout]) -> Rollout:
    """One rollout of the parts, with each env's fragments joined, so that returns and memories span them."""
    rollout = Rollout.join(parts)
    return replace(rollout, streams={name: _stitched(stream) for name, stream in rollout.streams.items()})


def _stitched(stream: Batch[np.ndarray]) -> Batch[np.ndarray]:
    seam, fresh = stream["seam"].copy(), stream["fresh"].copy()
    chains: list[list[int]] = []
    open_chains: dict[int, list[int]] = {}  # by the seam that they end in
    start = 0
    for last in np.flatnonzero(seam > 0).tolist():
        if (chain := open_chains.pop(-int(seam[start]), None)) is None:
            chains.append(chain := [])
        else:
            chain.pop()  # it only stood in for this fragment's first row
            seam[start], fresh[start] = 0, False
        chain += range(start, last + 1)
        if not fresh[last]:
            open_chains[int(seam[last])] = chain
        start = last + 1
    order = np.concatenate(chains)
    return map_columns(lambda column: column[order], stream | {"seam": seam, "fresh": fresh})
