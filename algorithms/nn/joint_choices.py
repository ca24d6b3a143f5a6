"""Several choices a step as one choice among their combinations, which is what Q-learning needs."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from marl.envs.specs.groups import Group
from marl.errors import ConfigError

MOST_COMBINATIONS = 4096


class JointChoices(nn.Module):
    """Between K choices of A options each, and one of J combinations. The last choice counts fastest."""

    options: Tensor  # [N, K, J]: each combination's
    real: Tensor  # [N, 1, J]: those that are not padding
    strides: Tensor  # [N, K]

    def __init__(self, group: Group) -> None:
        super().__init__()
        counts = group.real_actions.sum(-1)  # [N, K]
        totals = [math.prod(own) for own in counts.tolist()]
        self.count = max(totals)
        if self.count > MOST_COMBINATIONS:
            raise ConfigError(
                f"QMIX, VDN and DQN value every combination of an agent's choices, up to "
                f"{MOST_COMBINATIONS:,}, but the group {group.name!r} has {self.count:,}. Use ppo or mappo."
            )
        strides, joint = np.array(totals)[:, None] // counts.cumprod(1), np.arange(self.count)
        # Acting chooses in NumPy, on the host.
        self._options = joint // strides[..., None] % counts[..., None]
        self._real = joint < np.array(totals)[:, None, None]
        for name, array in (("options", self._options), ("real", self._real), ("strides", strides)):
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def mask(self, mask: Tensor) -> Tensor:
        """`[..., N, K, A]` to `[..., N, 1, J]`: a combination is legal if each of its options is."""
        return mask.gather(-1, self.options.expand(*mask.shape[:-1], -1)).all(-2, keepdim=True) & self.real

    def join(self, actions: Tensor) -> Tensor:
        """`[..., N, K]` to `[..., N, 1]`."""
        return (actions * self.strides).sum(-1, keepdim=True)

    def split(self, joint: Tensor) -> Tensor:
        """`[B, N, 1]` to `[B, N, K]`."""
        options = self.options.expand(joint.shape[0], -1, -1, -1)
        return options.gather(-1, joint.expand(-1, -1, options.shape[2]).unsqueeze(-1)).squeeze(-1)

    def mask_array(self, mask: np.ndarray) -> np.ndarray:
        """As `mask`, for `[E, N, K, A]`."""
        return np.take_along_axis(mask, self._options[None], -1).all(-2, keepdims=True) & self._real

    def split_array(self, joint: np.ndarray) -> np.ndarray:
        """As `split`."""
        return np.take_along_axis(self._options[None], joint[..., None], -1)[..., 0]
