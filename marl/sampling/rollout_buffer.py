"""From the blocks that sampling leaves, one a step, to each group's stream. rollout.py gives the fields."""

from typing import Any

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.groups import Group
from marl.sampling.rollout import Stream

LARGE_BYTES = 16_000  # of a step's array: above this, a second copy costs more than a call for each step


def sort_by_env(blocks: list[dict[str, np.ndarray]]) -> Stream:
    """Blocks are in order of time. What one lacks is zero."""
    order = np.argsort(np.concatenate([block["env"] for block in blocks]), kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    rows = {}
    for name, like in max(blocks, key=len).items():
        if not like.size or like.nbytes > LARGE_BYTES:
            rows[name], stop = np.zeros((len(order), *like.shape[1:]), like.dtype), 0
            for block in blocks if like.size else []:
                start, stop = stop, stop + len(block["env"])
                if name in block:
                    rows[name][places[start:stop]] = block[name]
            continue
        parts: list[Any] = [
            block[name] if name in block else np.zeros((len(block["env"]), *like.shape[1:]), like.dtype)
            for block in blocks
        ]
        rows[name] = np.concatenate(parts)[order]
    return rows


def group_stream(rows: Stream, group: Group, team_reward: np.ndarray | None, memory_size: int) -> Stream:
    """Without the group's `team_reward` `[R]`, each agent has its own, and its own ends of episodes."""
    own = group.index
    seen = ObsBatch(**{name: rows[name] for name in ObsBatch.__dataclass_fields__}).of(group)
    cut: Any = rows["cut"][:, own]
    if team_reward is not None:  # a team goes on while any member does
        cut = cut & ~seen["present"].any(1, keepdims=True)
    present = seen["present"] | cut
    remains: Any = np.roll(present, -1, 0)
    if team_reward is not None:
        cut, remains = cut.any(1, keepdims=True), remains.any(1, keepdims=True)
    action = rows["action"][:, own, : group.action_width]
    return seen | {
        "present": present,
        "acted": rows["acted"][:, None] & ~cut,
        # Whoever is gone when an episode is truncated has nothing to bootstrap from.
        "terminated": rows["terminated"][:, None] | (rows["truncated"][:, None] & ~remains),
        "reward": rows["reward"][:, own] if team_reward is None else team_reward[:, None],
        "action": action.astype(np.int64, copy=False) if group.is_discrete else action,
        "log_prob": rows["log_prob"][:, own],
        "memory": rows["memory"][:, own, :memory_size],
        **{name: rows[name] for name in ("state", "state_pixels", "fresh")},
        **({"targets": rows["targets"][:, own]} if group.targets else {}),
    }
