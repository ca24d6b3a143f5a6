"""What sampling produces: streams of rows, and finished episodes.

A stream maps field names to arrays `[R, ...]`; N is the group's agents. Each env's steps follow one another,
so the row after one that `acted` holds its next observation. A row that did not act only supplies that, after
a truncation, before a fault and at the end of a fragment. Losses take windows of a stream, `[B, T, N, ...]`.

    obs [R, N, D]   pixels [R, N, P]   state [R, S]   state_pixels [R, Q]   (the pixels are uint8)
    present [R, N]   action_mask [R, N, K, A]   action [R, N, K]   log_prob [R, N]
    reward, terminated, acted [R, 1]; with individual rewards [R, N]
    memory [R, N, H]: the GRU's state before the row; H is 0 without one
    targets [R, N, T]: only where the env declares auxiliary ones; NaN where it gave none
    fresh [R]: the row does not follow the one before, so a GRU starts from `memory`
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Stream = dict[str, np.ndarray]


@dataclass
class Episode:
    """What callbacks get. It keeps totals, not steps."""

    id_: str
    seed: int
    length: int = 0
    agent_length: int = 0
    team_return: float = 0.0
    group_returns: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # the env's own, as means over the steps
    is_terminated: bool = False
    is_truncated: bool = False
    custom_data: dict[str, Any] = field(default_factory=dict)
    summed_return: float = 0.0  # over all the agents

    @property
    def is_done(self) -> bool:
        return self.is_terminated or self.is_truncated

    def get_return(self) -> float:
        return self.team_return

    def env_steps(self) -> int:
        return self.length

    def agent_steps(self) -> int:
        return self.agent_length

    def __len__(self) -> int:
        return self.length


@dataclass
class Rollout:
    streams: dict[str, Stream]  # by group
    episodes: list[Episode]  # those that ended
    steps: int
    reward: float = 0.0  # the team's, over all the steps
    version: int = 0  # of the weights that acted; the oldest, once joined
    seconds: dict[str, float] = field(default_factory=dict)  # that one runner spent on it; see timing.py

    def env_steps(self) -> int:
        return self.steps

    def agent_steps(self) -> int:
        return sum(int((stream["present"] & stream["acted"]).sum()) for stream in self.streams.values())

    @classmethod
    def join(cls, parts: Sequence["Rollout"]) -> "Rollout":
        if len(parts) == 1:
            return parts[0]
        streams = {
            group: {name: np.concatenate([part.streams[group][name] for part in parts]) for name in stream}
            for group, stream in parts[0].streams.items()
        }
        episodes = [episode for part in parts for episode in part.episodes]
        steps, reward = sum(part.steps for part in parts), sum(part.reward for part in parts)
        return cls(streams, episodes, steps, reward, min(part.version for part in parts))


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Statistics under RLlib's names; NaN before any episode has ended."""
    summary: dict[str, Any] = {}
    for name, values in (
        ("return", [each.team_return for each in episodes]),
        ("summed_return", [each.summed_return for each in episodes]),
        ("len", list(map(len, episodes))),
    ):
        for statistic, function in (("mean", np.mean), ("min", np.min), ("max", np.max)):
            summary[f"episode_{name}_{statistic}"] = float(function(values)) if values else float("nan")
    summary["module_episode_returns_mean"] = _means(episode.group_returns for episode in episodes)
    summary["metrics"] = _means(episode.metrics for episode in episodes)
    return summary


def _means(rows: Iterable[dict[str, float]]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in columns.items()}
