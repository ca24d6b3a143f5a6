"""A GroupModule as an RLlib RLModule."""

from typing import Any

from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.util import log_once
from torch import Tensor

from marl.algorithms.module import GroupModule
from marl.sampling.batch import Batch

# RLModule's constructor warns of its own use of a deprecated class, once a process. This marks it as given.
log_once("RLModule(config=[RLModuleConfig object])")


class GroupRLModule(GroupModule, TorchRLModule):
    """A group's RLModule. Its `model_config` holds the `group`, `settings` and `parts` of a GroupModule."""

    model_config: dict[str, Any]
    inference_only: bool
    __init__ = TorchRLModule.__init__  # which calls `setup`

    def setup(self) -> None:
        GroupModule.__init__(self, **self.model_config, inference_only=self.inference_only)

    def _forward(self, batch: Batch[Tensor], **_: object) -> dict[str, Tensor]:
        if (shape := batch["obs"].shape)[2:] != (self.group.obs_size,):
            raise ValueError(
                f"`obs` is {list(shape)}, but this module takes a whole group's flat observations, [batch, "
                f"{len(self.group.agents)}, {self.group.obs_size}]. To act on what the env gives, call "
                "marl.load_policy(algorithm).act(observations, infos)."
            )
        return self.infer(batch)
