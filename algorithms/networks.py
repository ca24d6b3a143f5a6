"""The networks of a group's agents. Shapes: `[B, T, N, ...]` for batch, time and agents."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from marl.algorithms.encoders import Architecture, Encoder, OwnEncoder, Rows
from marl.envs.groups import Group
from marl.envs.spaces import Layout

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


class SharedNetwork(nn.Module):
    """From each agent's own observations, and with `recurrent` its history, to `outputs` numbers.

    With `extra`, that many more inputs are read from `rows["extra"]`.
    """

    def __init__(
        self, layouts: Sequence[Layout], outputs: int, architecture: Architecture, extra: int
    ) -> None:
        super().__init__()
        hiddens, activation = architecture["fcnet_hiddens"], ACTIVATIONS[architecture["fcnet_activation"]]
        self._extra, self.memory_size = extra, hiddens[-1] * architecture["recurrent"]
        self.encoder = (
            OwnEncoder(layouts, architecture)
            if architecture["encoder"]
            else Encoder(layouts, hiddens[0], architecture)
        )
        self.first = nn.Linear(self.encoder.size + extra, hiddens[0])
        # Each agent's own first bias is the same as a one-hot id among the inputs.
        self.identity = nn.Parameter(torch.empty(len(layouts), hiddens[0]).uniform_(-0.1, 0.1))
        layers: list[nn.Module] = [activation()]
        for before, after in itertools.pairwise(hiddens):
            layers += [nn.Linear(before, after), activation()]
        self.rest = nn.Sequential(*layers)
        self.gru = nn.GRUCell(hiddens[-1], hiddens[-1]) if self.memory_size else None
        self.head = nn.Linear(hiddens[-1], outputs)

    def observe(self, stream: Rows) -> None:
        """Updates the normalisers from newly sampled rows."""
        self.encoder.observe(stream["obs"], stream["pixels"], stream["present"] & stream["acted"])

    def step(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """One step of `[B, N, ...]`: the outputs and the next memory."""
        features, memory = self._features(rows), rows["memory"]
        if self.gru is None:
            return self.head(features), memory
        memory = self._remember(features, memory, rows["present"])
        return self.head(features + memory), memory

    def forward(self, rows: Rows) -> Tensor:
        """The outputs `[B, T, N, outputs]` for windows of a stream."""
        features = self._features(rows)
        if self.gru is None:
            return self.head(features)
        memory, memories = rows["memory"][:, 0], []
        for time, now in enumerate(features.unbind(1)):
            memory = torch.where(rows["fresh"][:, time, None, None], rows["memory"][:, time], memory)
            memory = self._remember(now, memory, rows["present"][:, time])
            memories.append(memory)
        return self.head(features + torch.stack(memories, 1))

    def _features(self, rows: Rows) -> Tensor:
        inputs = self.encoder(rows["obs"], rows["pixels"], rows["present"])
        if self._extra:
            inputs = torch.cat([inputs, rows["extra"]], -1)
        return self.rest(self.first(inputs) + self.identity)

    def _remember(self, features: Tensor, memory: Tensor, present: Tensor) -> Tensor:
        """An absent agent's memory waits for it."""
        assert self.gru is not None
        updated = self.gru(features.flatten(0, 1), memory.flatten(0, 1)).view(memory.shape)
        return updated.where(present.unsqueeze(-1), memory)


class SeparateNetworks(nn.Module):
    """A network for each agent, behind SharedNetwork's interface."""

    def __init__(
        self, layouts: Sequence[Layout], outputs: int, architecture: Architecture, extra: int
    ) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(
            SharedNetwork([each], outputs, architecture, extra) for each in layouts
        )
        self.memory_size = architecture["fcnet_hiddens"][-1] * architecture["recurrent"]

    def observe(self, stream: Rows) -> None:
        stream = stream | {"acted": stream["acted"].expand_as(stream["present"])}
        for member, own in self._split(stream, "acted"):
            member.observe(own)

    def step(self, rows: Rows) -> tuple[Tensor, Tensor]:
        outputs, memories = zip(*(member.step(own) for member, own in self._split(rows)), strict=True)
        return torch.cat(outputs, -2), torch.cat(memories, -2)

    def forward(self, rows: Rows) -> Tensor:
        return torch.cat([member(own) for member, own in self._split(rows)], -2)

    def _split(self, rows: Rows, *also: str) -> list[tuple[SharedNetwork, Rows]]:
        axis = rows["present"].ndim - 1
        names = {"obs", "pixels", "present", "memory", "extra", *also} & rows.keys()
        columns = {name: rows[name].split(1, axis) for name in names}
        return [
            (member, rows | {name: parts[slot] for name, parts in columns.items()})
            for slot, member in enumerate(self.members)
        ]


@torch.no_grad()
def start_near_zero(layer: Any) -> None:
    """Random first outputs would be a policy's prejudice, or values that long drown rare rewards."""
    layer.weight *= 0.01
    layer.bias.zero_()


def agent_network(
    group: Group, outputs: int, architecture: Architecture, extra: int = 0
) -> SharedNetwork | SeparateNetworks:
    kind = SharedNetwork if architecture["share_weights"] else SeparateNetworks
    return kind([agent.observation for agent in group.agents], outputs, architecture, extra)
