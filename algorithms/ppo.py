"""PPO and MAPPO: one policy-gradient learner with two critics."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.module import GroupModule
from marl.algorithms.nn.actors import StochasticActor
from marl.algorithms.objectives.ppo import PPOObjective
from marl.config.algorithm_settings import PPOSettings
from marl.rllib.algorithm import TeamAlgorithm
from marl.rllib.config import TeamConfig
from marl.rllib.learner import GATHERED_BYTES, TeamLearner, split
from marl.sampling.batch import Batch, columns, map_columns


class PPOLearner(TeamLearner):
    """Makes `num_epochs` passes over each rollout, in shuffled minibatches."""

    settings: PPOSettings

    def learn(self, name: str, stream: Batch[np.ndarray]) -> None:
        settings, module = self.settings, self.module[name]
        stale = self.timesteps.get("weights_lag", 0) > 0
        rows = module.objective.prepare(module.actor, self.tensors(stream), stale)

        # Windows [W, T] of row numbers. The last row never acted, so it serves as padding.
        length = settings.unroll_length if settings.recurrent else 1
        acted = stream["acted"].max(1)
        last = len(acted) - 1
        windows = np.minimum(np.arange(0, last, length)[:, None] + np.arange(length), last)
        windows = windows[acted[windows].any(1)]
        if len(windows) < self.peers:
            return

        updates = max(1, round(acted.sum() / (settings.minibatch_size * self.peers)))  # in each epoch
        updates = min(updates, len(windows) // self.peers)
        self.statistics["reuse"] = settings.num_epochs
        for _ in range(settings.num_epochs):
            minibatches = np.array_split(self.rng.permutation(windows), updates * self.peers)
            for batch in self._batches(rows, minibatches[self.rank :: self.peers]):
                self.optimizer_step(name, batch)

    def _batches(self, rows: Batch[Tensor], minibatches: list[np.ndarray]) -> Iterator[Batch[Tensor]]:
        row_bytes = sum(column[:1].nbytes for column in columns(rows).values())
        at_once = max(1, GATHERED_BYTES // (minibatches[0].size * row_bytes))
        for start in range(0, len(minibatches), at_once):
            some = minibatches[start : start + at_once]
            yield from split(self._gather(rows, np.concatenate(some)), [len(each) for each in some])

    def _gather(self, rows: Batch[Tensor], windows: np.ndarray) -> Batch[Tensor]:
        index = torch.from_numpy(windows.ravel()).to(self.device)
        return map_columns(lambda column: column.index_select(0, index).unflatten(0, windows.shape), rows)


class PPOModule(GroupModule):
    """A stochastic actor, and a critic that sees what the actor sees."""

    central_critic = False

    def build_actor(self) -> StochasticActor:
        return StochasticActor(self.group, self.settings.architecture())

    def build_objective(self) -> PPOObjective:
        assert isinstance(self.actor, StochasticActor)
        return PPOObjective(self.actor, self.group, self.central_critic, self.settings)


class MAPPOModule(PPOModule):
    """A stochastic actor, and a critic that also sees the state."""

    central_critic = True


class PPOConfig(TeamConfig):
    """PPO's AlgorithmConfig."""

    settings_class = PPOSettings
    module_class, default_learner = PPOModule, PPOLearner


class MAPPOConfig(TeamConfig):
    """MAPPO's AlgorithmConfig."""

    settings_class = PPOSettings
    module_class, default_learner = MAPPOModule, PPOLearner


class PPO(TeamAlgorithm, name="ppo", config=PPOConfig):
    """Independent PPO: each agent's critic sees only what that agent sees."""


class MAPPO(TeamAlgorithm, name="mappo", config=MAPPOConfig):
    """PPO whose critic also sees the global state."""

    @property
    def uses_state(self) -> bool:
        return True
