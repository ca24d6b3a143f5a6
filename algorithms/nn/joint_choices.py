"""Several choices a step as one choice among their combinations, which is what Q-learning needs."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from marl.envs.specs.groups import Group
from marl.errors import ConfigError

MAX_COMBINATIONS = 4096


class JointChoices(nn.Module):
    """Maps K choices of A options each to one of J combinations, and back. The last choice varies fastest."""

    options: Tensor  # [N, K, J]: the option of each choice in each combination
    real: Tensor  # [N, 1, J]: the combinations that are not padding
    strides: Tensor  # [N, K]

    def __init__(self, group: Group) -> None:
        super().__init__()
        counts = group.real_actions.sum(-1)  # [N, K]
        totals = [math.prod(own) for own in counts.tolist()]
        self.count = max(totals)
        if self.count > MAX_COMBINATIONS:
            raise ConfigError(
                f"QMIX, VDN and DQN value every combination of an agent's choices, up to "
                f"{MAX_COMBINATIONS:,}, but the group {group.name!r} has {self.count:,}. Use ppo or mappo."
            )
        strides, joint = np.array(totals)[:, None] // counts.cumprod(1), np.arange(self.count)
        options, real = (
            joint // strides[..., None] % counts[..., None],
            joint < np.array(totals)[:, None, None],
        )
        for name, array in (("options", options), ("real", real), ("strides", strides)):
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def mask(self, mask: Tensor) -> Tensor:
        """The legal combinations `[..., N, 1, J]`: those whose options `[..., N, K, A]` all are."""
        return mask.gather(-1, self.options.expand(*mask.shape[:-1], -1)).all(-2, keepdim=True) & self.real

    def join(self, actions: Tensor) -> Tensor:
        """The combination `[..., N, 1]` of actions `[..., N, K]`."""
        return (actions * self.strides).sum(-1, keepdim=True)

    def split(self, joint: Tensor) -> Tensor:
        """The actions `[B, N, K]` of a combination `[B, N, 1]`."""
        options = self.options.expand(joint.shape[0], -1, -1, -1)
        return options.gather(-1, joint.expand(-1, -1, options.shape[2]).unsqueeze(-1)).squeeze(-1)
