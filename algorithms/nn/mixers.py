"""Mixers: from the agents' action values `[..., B, T, N]` to the values that are fitted to returns."""

import torch
from torch import Tensor, nn

from marl.algorithms.nn.encoders import StateEncoder
from marl.algorithms.nn.networks import start_near_zero
from marl.algorithms.nn.normalizers import NormalizedActivation
from marl.config.architecture import Architecture
from marl.envs.specs.groups import Group
from marl.sampling.batch import Batch


class Mixer(nn.Module):
    """The identity, for DQN: every agent's own value is fitted, `[B, T, N]`.

    An absent agent's value stays in, and learns what its team goes on to earn.
    """

    def forward(self, values: Tensor, rows: Batch[Tensor]) -> Tensor:
        """The values to fit, from those of the agents' actions."""
        return values

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        """Updates any normalisers from newly sampled rows."""


class SumMixer(Mixer):
    """VDN (Sunehag et al. 2018): the sum over the agents that act or wait, `[B, T, 1]`."""

    def forward(self, values: Tensor, rows: Batch[Tensor]) -> Tensor:
        return values.where(rows.get("seen", rows["present"]), 0).sum(-1, keepdim=True)


class MonotonicMixer(Mixer):
    """QMIX (Rashid et al. 2018): a network whose non-negative weights come from the state, `[B, T, 1]`."""

    def __init__(self, group: Group, architecture: Architecture) -> None:
        super().__init__()
        agents, width = len(group.agents), architecture["mixing_embed_dim"]
        self.state = StateEncoder(group, width, architecture)
        # The first layers of the four hypernetworks, side by side.
        self._sizes = [width, 2 * width, 2 * width, 2 * width]
        self.from_state = nn.Linear(self.state.size, sum(self._sizes))
        self.first_weights = nn.Linear(2 * width, agents * width)
        self.last_weights, self.last_bias = nn.Linear(2 * width, width), nn.Linear(2 * width, 1)
        self.activation = NormalizedActivation("relu", architecture.get("layer_norm", False))
        start_near_zero(self.from_state, outputs=width)
        start_near_zero(self.last_bias)

    def forward(self, values: Tensor, rows: Batch[Tensor]) -> Tensor:
        first_bias, *codes = self.from_state(self.state(rows).flatten(0, -2)).split(self._sizes, 1)
        first, last, bias = map(self.activation, codes)
        seen = rows.get("seen", rows["present"])
        own = values.where(seen, 0).reshape(-1, len(bias), values.shape[-1], 1)  # [..., B * T, N, 1]
        weights = self.first_weights(first).abs().view(*own.shape[1:3], -1)  # [B * T, N, width]
        hidden = nn.functional.elu((own * weights).sum(-2) + first_bias)
        total = torch.sum(hidden * self.last_weights(last).abs(), -1, keepdim=True) + self.last_bias(bias)
        return total.view(*values.shape[:-1], 1)

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        self.state.update_normalizers(stream)
