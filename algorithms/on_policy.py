"""The learner of the algorithms that use each sample for one round."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.nn.actors import StochasticActor
from marl.algorithms.objectives.cloning import cloning_loss
from marl.config.algorithm_settings import PPOSettings
from marl.devices.transfer import all_to_host, to_device
from marl.errors import ConfigError
from marl.learning.cloning import CloningLearner
from marl.learning.learner import GATHERED_BYTES, split
from marl.sampling.batch import Batch, columns, map_columns
from marl.schema.values import scheduled

# Of the rows in which none of a group acts, as between its turns. Their values matter only at a cut.
WAITING_SHARE = 0.125


class OnPolicyLearner(CloningLearner):
    """Makes `num_epochs` passes over each rollout, in shuffled minibatches. It first clones any `input`."""

    settings: PPOSettings
    settings_base = PPOSettings

    def learn(self, name: str, stream: Batch[np.ndarray]) -> None:
        module, stale = self.module[name], self.timesteps.get("weights_lag", 0) > 0
        self.statistics["gamma"] = module.objective.gamma
        rows = module.objective.prepare(module.actor, self.tensors(stream), stale)
        if self._is_warming_up and "advantage" in rows:  # an untrained critic's would undo the clone
            rows["advantage"] = torch.zeros_like(rows["advantage"])
        self.fit(name, rows)

    def check_takes_input(self) -> None:
        for module in self.module.values():
            if not isinstance(module.actor, StochasticActor):
                raise ConfigError(
                    f"`input` is cloned by its likelihood, which the policy {type(module.actor).__name__} "
                    "does not give. Extend StochasticActor, or remove `input`."
                )

    def cloning_step(self, name: str, batch: Batch[Tensor]) -> None:
        self._optimizers[name].step(self._cloning_loss(name, batch))

    def compute_loss_for_module(self, *, module_id: str, batch: Batch[Tensor], **more: object) -> Tensor:
        loss = super().compute_loss_for_module(module_id=module_id, batch=batch, **more)
        if self.recorded and (coeff := scheduled(self.settings.cloning_coeff, self.env_steps)):
            loss = loss + coeff * self._cloning_loss(module_id, self.recorded_batch(module_id))
        return loss

    def fit(self, name: str, rows: Batch[Tensor]) -> None:
        """Makes the passes over a group's prepared rows, `[R, ...]`."""
        settings = self.settings
        # Windows [W, T] of row numbers. The last row never acted, so it serves as padding.
        length = settings.unroll_length if settings.recurrent else 1
        acted, present = (
            each.numpy() for each in all_to_host([rows["acted"].any(1), rows["present"].any(1)])
        )
        if not settings.recurrent and (waiting := acted & ~present).any():
            acted[waiting] = self.rng.random(waiting.sum()) < WAITING_SHARE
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
            if name in self.compiled and self.compiled[name].is_worthwhile():
                minibatches = [_padded(each, last) for each in minibatches]
            for batch in self._batches(rows, minibatches[self.rank :: self.peers]):
                self.run_update(name, batch)

    @property
    def _is_warming_up(self) -> bool:
        return bool(self.recorded) and self.env_steps <= self.settings.critic_warmup

    def _cloning_batch_size(self, env_steps: int) -> int:
        return self.settings.minibatch_size

    def _cloning_loss(self, name: str, batch: Batch[Tensor]) -> Tensor:
        module = self.module[name]
        batch = module.perception(batch) if module.perception else batch
        loss = cloning_loss(module.actor, module.actor.network(batch), batch)
        self.statistics["cloning_loss"] = loss.detach()
        return loss

    def _batches(self, rows: Batch[Tensor], minibatches: list[np.ndarray]) -> Iterator[Batch[Tensor]]:
        row_bytes = sum(column[:1].nbytes for column in columns(rows).values())
        at_once = max(1, GATHERED_BYTES // (minibatches[0].size * row_bytes))
        for start in range(0, len(minibatches), at_once):
            some = minibatches[start : start + at_once]
            yield from split(self._gather(rows, np.concatenate(some)), [len(each) for each in some])

    def _gather(self, rows: Batch[Tensor], windows: np.ndarray) -> Batch[Tensor]:
        on_host = torch.from_numpy(windows.ravel())
        index = to_device(on_host, self.device)

        def gathered(column: Tensor) -> Tensor:
            return column.index_select(0, on_host if column.is_cpu else index).unflatten(0, windows.shape)

        return map_columns(gathered, rows)


def _padded(windows: np.ndarray, padding: int) -> np.ndarray:
    """The windows, and up to an eighth more of the row `padding`. Compiled code serves only one size."""
    multiple = 2 ** max(len(windows).bit_length() - 4, 0)
    if not (missing := -len(windows) % multiple):
        return windows
    return np.concatenate([windows, np.full((missing, windows.shape[1]), padding)])
