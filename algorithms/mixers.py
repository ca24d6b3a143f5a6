"""Mixers: from the agents' action values `[B, T, N]` to the values that are fitted to returns."""

import torch
from torch import Tensor, nn

from marl.algorithms.encoders import Architecture, Rows, StateEncoder
from marl.algorithms.networks import start_near_zero
from marl.envs.groups import Group


class Mixer(nn.Module):
    """DQN's: none. Every agent's own value is fitted, `[B, T, N]`.

    An absent agent's value stays in, and learns what its team goes on to earn.
    """

    def forward(self, values: Tensor, rows: Rows) -> Tensor:
        return values

    def observe(self, stream: Rows) -> None:
        """Takes note of newly sampled rows."""


class SumMixer(Mixer):
    """VDN (Sunehag et al. 2018): the sum over the agents present, `[B, T, 1]`."""

    def forward(self, values: Tensor, rows: Rows) -> Tensor:
        return values.where(rows["present"], 0).sum(-1, keepdim=True)


class MonotonicMixer(Mixer):
    """QMIX (Rashid et al. 2018): a network whose non-negative weights come from the state, `[B, T, 1]`."""

    def __init__(self, group: Group, architecture: Architecture) -> None:
        super().__init__()
        agents, width = len(group.agents), architecture["mixing_embed_dim"]
        self.state = StateEncoder(group, width, architecture)
        inputs = self.state.size

        def hypernetwork(outputs: int) -> nn.Sequential:
            return nn.Sequential(nn.Linear(inputs, 2 * width), nn.ReLU(), nn.Linear(2 * width, outputs))

        self.first_weights, self.first_bias = hypernetwork(agents * width), nn.Linear(inputs, width)
        self.last_weights, self.last_bias = hypernetwork(width), hypernetwork(1)
        start_near_zero(self.first_bias)
        start_near_zero(self.last_bias[-1])

    def forward(self, values: Tensor, rows: Rows) -> Tensor:
        state = self.state(rows)
        values = values.where(rows["present"], 0).unsqueeze(-1)  # [B, T, N, 1]
        weights = self.first_weights(state).abs().unflatten(-1, (values.shape[-2], -1))  # [B, T, N, width]
        hidden = nn.functional.elu((values * weights).sum(-2) + self.first_bias(state))
        return torch.sum(hidden * self.last_weights(state).abs(), -1, keepdim=True) + self.last_bias(state)

    def observe(self, stream: Rows) -> None:
        self.state.observe(stream)
