"""Networks that a group's agents share. Shapes: `[B, T, N, ...]` for batch, time and agents."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


class Normalizer(nn.Module):
    """Standardises by the mean and variance of all that `update` has seen."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, *shape: int, limit: float = 10.0) -> None:
        super().__init__()
        self._limit = limit
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean).mul_(self.scale).clamp_(-self._limit, self._limit)

    def undo(self, values: Tensor) -> Tensor:
        return values / self.scale + self.mean

    @torch.no_grad()
    def update(self, values: Tensor, counted: Tensor) -> None:
        """`counted` covers the leading axes of `values`. The merge is Chan's, for parallel variances."""
        counted = counted.reshape(-1, *[1] * self.mean.ndim)
        values = values.reshape(len(counted), *self.mean.shape)
        count = counted.sum()
        mean = values.where(counted, 0).sum(0) / count.clamp(min=1)
        variance = (values - mean).where(counted, 0).square().sum(0) / count.clamp(min=1)
        self.count += count
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.mean += share * shift
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
        # What has not varied yet is left unscaled, or its first change would look enormous.
        constant = self.variance <= 1e-12 + 1e-10 * self.mean.square()
        self.scale.copy_(self.variance.rsqrt().masked_fill(constant, 1))


class AgentLayers(nn.Module):
    """Hidden layers over `[..., N, inputs]`. Each agent's own first bias equals a one-hot id as input."""

    def __init__(self, agents: int, inputs: int, hiddens: Sequence[int], activation: str) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hiddens[0])
        self.identity = nn.Parameter(torch.empty(agents, hiddens[0]).uniform_(-0.1, 0.1))
        layers: list[nn.Module] = [ACTIVATIONS[activation]()]
        for before, after in itertools.pairwise(hiddens):
            layers += [nn.Linear(before, after), ACTIVATIONS[activation]()]
        self.rest = nn.Sequential(*layers)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.rest(self.first(inputs) + self.identity)


class AgentNetwork(nn.Module):
    """From each agent's own observations, and with `recurrent` its history, to `outputs` numbers."""

    def __init__(
        self, agents: int, inputs: int, outputs: int, hiddens: Sequence[int], activation: str, recurrent: bool
    ) -> None:
        super().__init__()
        self.memory_size = hiddens[-1] if recurrent else 0
        self.normalizer = Normalizer(inputs)
        self.layers = AgentLayers(agents, inputs, hiddens, activation)
        self.gru = nn.GRUCell(hiddens[-1], hiddens[-1]) if recurrent else None
        self.head = nn.Linear(hiddens[-1], outputs)

    def inputs(self, obs: Tensor, present: Tensor) -> Tensor:
        return self.normalizer(obs).masked_fill_(~present.unsqueeze(-1), 0)

    def step(self, obs: Tensor, present: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step of `[B, N, ...]`: the outputs and the next memory."""
        features = self.layers(self.inputs(obs, present))
        if self.gru is None:
            return self.head(features), memory
        memory = self.gru(features.flatten(0, 1), memory.flatten(0, 1)).view_as(memory)
        return self.head(features + memory), memory

    def forward(self, rows: dict[str, Tensor]) -> Tensor:
        """The outputs `[B, T, N, outputs]` for windows of a stream."""
        features = self.layers(self.inputs(rows["obs"], rows["present"]))
        if self.gru is None:
            return self.head(features)
        memory, memories = rows["memory"][:, 0], []
        for time, now in enumerate(features.unbind(1)):
            memory = torch.where(rows["fresh"][:, time, None, None], rows["memory"][:, time], memory)
            memory = self.gru(now.flatten(0, 1), memory.flatten(0, 1)).view_as(memory)
            memories.append(memory)
        return self.head(features + torch.stack(memories, 1))


def global_state(rows: dict[str, Tensor], state_size: int) -> Tensor:
    """The env's state, or where it has none the group's joined observations."""
    if state_size:
        return rows["state"]
    return rows["obs"].masked_fill(~rows["present"].unsqueeze(-1), 0).flatten(-2)
