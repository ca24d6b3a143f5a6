"""From the steps of a pool of envs, in order of time, to each group's stream of rows."""

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.groups import Group
from marl.sampling.batch import Batch

Columns = dict[str, np.ndarray]  # the whole team's, by name
LARGE_BYTES = 16_000  # of a step's array: above this, a second copy costs more than a call for each step


class RolloutBuffer:
    """The rows of one rollout. It keeps the arrays that it is given, so that a step costs no copy."""

    def __init__(self) -> None:
        self._blocks: list[tuple[np.ndarray, Columns]] = []

    def append(self, envs: np.ndarray, columns: Columns) -> None:
        """Adds one row for each of these envs. A column that it lacks is zero."""
        self._blocks.append((envs, columns))

    def rows(self) -> Columns:
        """All the rows, env by env, and for each in order of time."""
        order = np.argsort(np.concatenate([envs for envs, _ in self._blocks]), kind="stable")
        places, rows = np.argsort(order), {}
        for name, like in max((columns for _, columns in self._blocks), key=len).items():
            if 0 < like.nbytes <= LARGE_BYTES:
                parts = [
                    columns[name] if name in columns else np.zeros((len(envs), *like.shape[1:]), like.dtype)
                    for envs, columns in self._blocks
                ]
                rows[name] = np.concatenate(parts)[order]
                continue
            rows[name], stop = np.zeros((len(order), *like.shape[1:]), like.dtype), 0
            for envs, columns in self._blocks if like.size else []:
                start, stop = stop, stop + len(envs)
                if name in columns:
                    rows[name][places[start:stop]] = columns[name]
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
    return stream
