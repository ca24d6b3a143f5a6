"""The base of objectives that learn from replay: target networks, a value offset and averaged weights."""

import copy
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.actors import Actor
from marl.algorithms.nn.weights import PolyakAverage
from marl.algorithms.objectives.base import Objective
from marl.config.algorithm_settings import ReplaySettings
from marl.envs.specs.groups import Group
from marl.learning.compiling.tracing import Number
from marl.sampling.acting import Policy
from marl.sampling.batch import Batch

Network = TypeVar("Network", bound=nn.Module)
OFFSET_RATE = 0.3  # the share of an update's mean TD error that is added to the value offset


class ReplayObjective(Objective):
    """An off-policy objective. A subclass sets `_targets`, and has its loss report the mean `td_error`.

    The loss gets windows `[B, T + n, ...]`, for n-step targets, and fits their first T steps.
    """

    _targets: PolyakAverage
    is_offline = False  # whether this round learns from `input` alone

    def __init__(self, actor: Actor, group: Group, settings: ReplaySettings) -> None:
        super().__init__(actor, group, settings)
        self._centers, self._averaging = settings.center_values, settings.weight_averaging
        self.average_actor = frozen_copy(actor) if self._averaging else None
        self._average = PolyakAverage([actor], [self.average_actor]) if self.average_actor else None

    def begin_round(self, actor: Actor, env_steps: int) -> dict[str, float]:
        """Readies the actor for a round of updates, and returns any statistics of that round."""
        return {}

    def complete(self, rows: Batch[np.ndarray], rng: np.random.Generator) -> Batch[np.ndarray]:
        """Replayed windows, with any more columns that the loss needs."""
        return rows

    def acting(self, actor: Policy) -> nn.Module:
        return self.average_actor or actor

    def load(self, actor: Policy, weights: Mapping[str, np.ndarray]) -> None:
        self.reset_copies()  # in case `weights` has only the actor's
        super().load(actor, weights)

    def update_targets(self, tau: Number) -> None:
        """Moves the target networks, with their normalisers, `tau` of the way to the online ones."""
        self._targets.update(tau)

    def reset_copies(self) -> None:
        """Makes the target networks and the averaged actor equal to the online ones."""
        for average in filter(None, (self._targets, self._average)):
            average.update(1)

    def averaging_rate(self, updates: float) -> float:
        """How far the averaged actor moves, after this many updates.

        It averages over a tenth of the run at most, so that the first weights are soon forgotten.
        """
        return max(1 / (self._averaging or 1), 10 / (updates + 11))

    @torch.no_grad()
    def after_update(self, actor: Actor, td_error: Tensor, averaging_rate: Number) -> None:
        """Updates the value offset and the averaged actor.

        The offset is a scalar on all Q-values, so that the networks fit only the remainder (reward centring,
        Naik et al. 2024). It matters where time limits are bootstrapped: values then lie near
        r / (1 - gamma), and actions differ by a hundredth of that.
        """
        if self._centers:
            actor.value_offset += OFFSET_RATE * td_error.nan_to_num(0, 0, 0)
        if self._average:
            self._average.update(averaging_rate)


def frozen_copy(network: Network) -> Network:
    """A copy of a network whose parameters take no gradient."""
    return copy.deepcopy(network).requires_grad_(False)


def with_waiting_agents(rows: Batch[Tensor]) -> Batch[Tensor]:
    """Adds the column `seen`: the agents present, and absent ones that keep their last observation."""
    return rows | {"seen": rows["present"] | (rows["waited"] > 0)} if "waited" in rows else rows
