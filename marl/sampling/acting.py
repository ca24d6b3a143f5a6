"""Each group's actor, behind the team's arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from marl.devices.transfer import all_to_host
from marl.envs.specs.encoding import ObsBatch, random_actions
from marl.envs.specs.groups import Team


class Exploration(NamedTuple):
    """What an actor needs to explore."""

    rng: np.random.Generator
    env_steps: int  # of the whole run, for schedules
    uniform: bool = False  # ignore the policy altogether


Chosen = tuple[np.ndarray, np.ndarray, np.ndarray]  # actions, their log-probabilities, and the next memory
Act = Callable[[ObsBatch, np.ndarray, Exploration | None], Chosen]


class Acting(Protocol):
    """One group's policy, on NumPy arrays."""

    memory_size: int

    def act(self, seen: dict[str, np.ndarray], memory: np.ndarray, explore: Exploration | None) -> Chosen:
        """Actions `[E, N, K]`, their log-probabilities `[E, N]`, and the next memory `[E, N, H]`."""


class Request(NamedTuple):
    """An actor, and the arguments of its `act`."""

    actor: Any
    seen: dict[str, np.ndarray]
    memory: np.ndarray
    explore: Exploration | None


def act_together(requests: Sequence[Request]) -> list[Chosen]:
    """What each chooses. Those on a card all start first, so that the host waits once."""
    started = {
        number: each.actor.start(each.seen, each.memory)
        for number, each in enumerate(requests)
        if getattr(each.actor, "is_on_gpu", False)
    }
    fetched = iter(all_to_host([tensor for tensors in started.values() for tensor in tensors]))
    more = {number: [[next(fetched) for _ in tensors]] for number, tensors in started.items()}
    return [each.actor.act(*each[1:], *more.get(number, [])) for number, each in enumerate(requests)]


class TeamActor:
    """All the groups' actors. `fixed` ones act as they were saved, and a group with none plays at random."""

    def __init__(
        self, team: Team, learning: Mapping[str, Acting], fixed: Mapping[str, Acting], seed: int = 0
    ) -> None:
        self._team, self.learning, self._actors = team, learning, {**learning, **fixed}
        self.rng = np.random.default_rng([seed, 2])
        self._dtype = np.int64 if team.everyone.is_discrete else np.float32

    def reseeded(self, seed: int) -> "TeamActor":
        """The same actors, with another generator for random play."""
        fixed = {name: actor for name, actor in self._actors.items() if name not in self.learning}
        return TeamActor(self._team, self.learning, fixed, seed)

    def blank_memory(self, envs: int) -> np.ndarray:
        """The memory `[E, N, H]` at the start of an episode."""
        size = max((actor.memory_size for actor in self._actors.values()), default=0)
        return np.zeros((envs, len(self._team.agents), size), np.float32)

    def act(self, obs_batch: ObsBatch, memory: np.ndarray, explore: Exploration | None) -> Chosen:
        """As `Acting.act`, for the whole team."""
        shape = obs_batch.present.shape
        actions = np.zeros((*shape, self._team.everyone.action_width), self._dtype)
        log_probs, remembered = np.zeros(shape, np.float32), np.zeros_like(memory)
        requests, groups = [], []
        for group in self._team.groups:
            own, width, seen = group.index, group.action_width, obs_batch.of(group)
            actor, exploring = self._actors.get(group.name), explore
            if group.name not in self.learning:
                exploring = Exploration(self.rng, 0) if getattr(actor, "samples", False) else None
            if actor is None or (exploring and exploring.uniform):
                actions[:, own, :width] = random_actions(group, seen["action_mask"], self.rng)
            else:
                requests.append(Request(actor, seen, memory[:, own, : actor.memory_size], exploring))
                groups.append(group)
        for group, request, chosen in zip(groups, requests, act_together(requests), strict=True):
            own, width, size = group.index, group.action_width, request.actor.memory_size
            actions[:, own, :width], log_probs[:, own], remembered[:, own, :size] = chosen
        return actions, log_probs, remembered
