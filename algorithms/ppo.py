"""PPO and MAPPO: one policy-gradient learner with two critics."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch

from marl.algorithms.module import GroupModule
from marl.algorithms.nn.actors import StochasticActor, stochastic_actor
from marl.algorithms.nn.encoders import Rows
from marl.algorithms.objectives import PPOObjective
from marl.config.algorithm_settings import PPOSettings
from marl.rllib.algorithm import TeamAlgorithm
from marl.rllib.config import TeamConfig
from marl.rllib.learner import GATHERED_BYTES, TeamLearner, split
from marl.sampling.rollout import Stream


class PPOLearner(TeamLearner):
    settings: PPOSettings

    def learn(self, name: str, stream: Stream) -> None:
        settings, module = self.settings, self.module[name]
        rows = module.objective.prepare(module.actor, self.tensors(stream), stale=self.lag > 0)
        # Windows [W, T] of row numbers. The last row never acted, so it serves as padding.
        length, last = settings.sequence_length if settings.recurrent else 1, len(stream["acted"]) - 1
        windows = np.minimum(np.arange(0, last, length)[:, None] + np.arange(length), last)
        acted = stream["acted"].max(1)
        windows = windows[acted[windows].any(1)]
        if len(windows) < self.peers:
            return
        updates = max(1, round(acted.sum() / (settings.minibatch_size * self.peers)))
        updates = min(updates, len(windows) // self.peers)
        for _ in range(settings.num_epochs):
            parts = np.array_split(self.rng.permutation(windows), updates * self.peers)
            for batch in self._batches(rows, parts[self.rank :: self.peers]):
                self.optimizer_step(name, batch)

    def _batches(self, rows: Rows, parts: list[np.ndarray]) -> Iterator[Rows]:
        most = max(1, GATHERED_BYTES // (parts[0].size * sum(column[:1].nbytes for column in rows.values())))
        for start in range(0, len(parts), most):
            windows = np.concatenate(some := parts[start : start + most])
            index = torch.from_numpy(windows.ravel()).to(self.device)
            gathered = {
                key: each.index_select(0, index).unflatten(0, windows.shape) for key, each in rows.items()
            }
            yield from split(gathered, list(map(len, some)))


class PPOModule(GroupModule):
    central_critic: ClassVar[bool] = False

    def build_actor(self) -> StochasticActor:
        return stochastic_actor(self.group, self.settings.architecture())

    def build_objective(self) -> PPOObjective:
        assert isinstance(self.actor, StochasticActor)
        return PPOObjective(self.actor, self.group, self.central_critic, self.settings)


class MAPPOModule(PPOModule):
    central_critic = True


class PPOConfig(TeamConfig):
    settings_class = PPOSettings
    module_class, default_learner = PPOModule, PPOLearner


class MAPPOConfig(TeamConfig):
    settings_class = PPOSettings
    module_class, default_learner = MAPPOModule, PPOLearner


class _OnPolicy(TeamAlgorithm):
    _settings: PPOSettings

    @property
    def _fragments_per_round(self) -> int:
        return self._settings.fragments_per_round


class PPO(_OnPolicy, name="ppo", config=PPOConfig):
    """Independent PPO: each agent's critic sees only what that agent sees."""


class MAPPO(_OnPolicy, name="mappo", config=MAPPOConfig):
    """PPO whose critic also sees the global state."""

    @property
    def uses_state(self) -> bool:
        return True
