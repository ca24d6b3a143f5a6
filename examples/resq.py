"""ResQ (Shen et al. 2022) as a mixer, and a game that it solves and QMIX cannot.

marl train examples/resq.yaml
"""

import numpy as np
import torch
from gymnasium import Env, spaces
from torch import Tensor, nn


class ResQ(nn.Module):
    """Q = sum_i w_i(s) Q_i + b(s) + Q_r(s, a). Q_r is never above 0, and 0 for greedy actions."""

    def __init__(self, agents: int, state_size: int, actions: int) -> None:
        super().__init__()
        self.monotonic = nn.Sequential(nn.Linear(state_size, 64), nn.ReLU(), nn.Linear(64, agents + 1))
        self.residual = nn.Sequential(
            nn.Linear(state_size + agents * actions, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, values: Tensor, state: Tensor, best: Tensor, taken: Tensor) -> Tensor:
        mixing = self.monotonic(state)
        total = (nn.functional.softplus(mixing[..., 1:]) * values).sum(-1) + mixing[..., 0]
        residual = -self.residual(torch.cat([state, taken.flatten(-2)], -1)).squeeze(-1).abs()
        return total + residual * (values < best).any(-1)


class MatrixGame(Env):
    """Two agents choose once (Son et al. 2019). The best pair pays 8, but -12 if only one takes its part."""

    PAYOFFS = np.array([[8, -12, -12], [-12, 0, 0], [-12, 0, 0]])
    observation_space = spaces.Tuple([spaces.Discrete(1)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def reset(self, seed: int | None = None, options: object = None) -> tuple:
        return (0, 0), {}

    def step(self, actions: tuple[int, int]) -> tuple:
        return (0, 0), float(self.PAYOFFS[actions]), True, False, {}
