"""What the objectives that learn from replay share: target networks, centred values and averaged weights."""

import copy
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.actors import Actor
from marl.algorithms.nn.weights import Follower
from marl.algorithms.objectives.base import Loss, Objective
from marl.config.algorithm_settings import ReplaySettings
from marl.envs.specs.groups import Group
from marl.sampling.batch import Batch

Network = TypeVar("Network", bound=nn.Module)
LEVEL_RATE = 0.3  # the share of an update's mean TD error that goes to the level


class ReplayObjective(Objective):
    """A subclass sets `_targets`, and reports its loss's mean `td_error`."""

    _targets: Follower

    def __init__(self, actor: Actor, group: Group, settings: ReplaySettings) -> None:
        super().__init__(group, settings)
        self._centers, self._averaging = settings.center_values, settings.weight_averaging
        self.gamma = settings.gamma
        self._normalizes_rewards = settings.normalize_rewards
        self.average_actor = frozen_copy(actor) if self._averaging else None
        self._average = Follower([actor], [self.average_actor]) if self.average_actor else None

    def loss(self, actor: Actor, windows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """The loss on windows `[B, T + n, ...]`, for n-step targets. The first T steps are fitted."""
        raise NotImplementedError

    def begin_round(self, actor: Actor, env_steps: int) -> dict[str, float]:
        """Readies the actor for a round of updates, and returns any statistics of that round."""
        return {}

    def complete(self, rows: Batch[np.ndarray], rng: np.random.Generator) -> Batch[np.ndarray]:
        """Replayed windows, with any more columns that the loss needs."""
        return rows

    def acting(self, actor: Actor) -> nn.Module:
        return self.average_actor or actor

    def load(self, actor: Actor, weights: Mapping[str, np.ndarray]) -> None:
        self.reset_copies()  # for those that `weights` lack
        super().load(actor, weights)

    def update_normalizers(self, actor: Actor, stream: Batch[Tensor]) -> None:
        """Updates the online networks' normalisers from newly sampled rows."""
        actor.update_normalizers(stream, self._normalizes_rewards)
        if self.auxiliary is not None:
            self.auxiliary.update_normalizers(stream)

    def update_targets(self, tau: float) -> None:
        """Moves the target networks, with their normalisers, `tau` of the way to the online ones."""
        self._targets.move(tau)

    def reset_copies(self) -> None:
        """Makes the target networks and the averaged actor equal to the online ones."""
        for follower in filter(None, (self._targets, self._average)):
            follower.move(1)

    @torch.no_grad()
    def after_update(self, actor: Actor, td_error: Tensor, updates: float) -> None:
        """Moves the level, and the averaged actor. `updates` counts those so far.

        Where time limits are bootstrapped, values lie near r / (1 - gamma), and actions differ by a hundredth
        of that. The level takes that part from the networks, as in reward centring (Naik et al. 2024).
        """
        if self._centers:
            actor.level += LEVEL_RATE * td_error.nan_to_num(0, 0, 0)
        if self._average:  # over a tenth of the run at most, so that the first weights are soon forgotten
            self._average.move(max(1 / self._averaging, 10 / (updates + 11)))


def frozen_copy(network: Network) -> Network:
    """A copy that takes no gradient."""
    return copy.deepcopy(network).requires_grad_(False)


def with_waiting(rows: Batch[Tensor]) -> Batch[Tensor]:
    """The rows, with the last observations of agents that wait among those that are `seen`."""
    return rows | {"seen": rows["present"] | (rows["waited"] > 0)} if "waited" in rows else rows
