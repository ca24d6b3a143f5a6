"""A team's saved policy as one torch module, for export."""

from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.networks import SharedNetwork
from marl.envs.specs.groups import Group, Team
from marl.sampling.acting import NoiseGenerator, Policy
from marl.sampling.batch import Batch, map_columns


class ExportedTeam(nn.Module):
    """From the team's arrays `[B, N, ...]` to the env's own actions `[B, N, K]`, and any next memory.

    Absent agents, and groups that a script or chance played, get zeros. It replaces the actors' GRUs.
    """

    actors: Sequence[Policy]
    spaces: Sequence["_ActionSpaces"]

    def __init__(self, team: Team, actors: Mapping[str, Policy]) -> None:
        super().__init__()
        self._team, self._groups = team, [team.group(name) for name in actors]
        self.add_module("actors", nn.ModuleList(actors.values()))
        self.add_module("spaces", nn.ModuleList(map(_ActionSpaces, self._groups)))
        self.memory_size = max(actor.memory_size for actor in actors.values())
        self._dtype = torch.int64 if all(group.is_discrete for group in self._groups) else torch.float32
        for network in self.modules():
            if isinstance(network, SharedNetwork) and network.gru is not None:
                network.add_module("gru", _GruStep(network.gru))
        self.eval().requires_grad_(False)

    def example(self, rows: int) -> dict[str, Tensor]:
        """The inputs that it takes, in order: those that are not empty for this team."""
        return example_inputs(self._team, rows, self.memory_size)

    def forward(
        self,
        *,  # torch.export needs each input by name
        present: Tensor,
        obs: Tensor | None = None,
        pixels: Tensor | None = None,
        action_mask: Tensor | None = None,
        memory: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """`actions`, and `next_memory` if an actor is recurrent, for inputs like those of `example`."""
        width = self._team.everyone.action_width
        empty = torch.zeros_like(present, dtype=torch.float32).unsqueeze(-1)[..., :0]
        obs, pixels, memory = (empty if each is None else each for each in (obs, pixels, memory))
        rows = Batch(obs=obs, pixels=pixels, present=present, memory=memory)
        if action_mask is not None:
            rows["action_mask"] = action_mask
        actions = list(present.new_zeros(*present.shape, width, dtype=self._dtype).unbind(1))
        memories = list(rows["memory"].unbind(1))
        for group, actor, spaces in zip(self._groups, self.actors, self.spaces, strict=True):
            own = map_columns(itemgetter((slice(None), group.index)), rows)
            own["action_mask"] = spaces.legal(own)
            memory = own.pop("memory")[..., : actor.memory_size]
            chosen, memory, _ = actor.act(own, memory, NoiseGenerator() if actor.samples else None)
            chosen = spaces(chosen).to(self._dtype)
            chosen = nn.functional.pad(chosen * own["present"].unsqueeze(-1), (0, width - group.action_width))
            for member, slot in enumerate(group.slots):
                actions[slot] = chosen[:, member]
                if actor.memory_size:
                    padding = (0, self.memory_size - actor.memory_size)
                    memories[slot] = nn.functional.pad(memory[:, member], padding)
        remembered = {"next_memory": torch.stack(memories, 1)} if self.memory_size else {}
        return {"actions": torch.stack(actions, 1)} | remembered


def example_inputs(team: Team, rows: int, memory_size: int) -> dict[str, Tensor]:
    """A blank batch of an export's inputs, in order, without those that are empty for this team."""
    everyone, shape = team.everyone, (rows, len(team.agents))
    inputs = {
        "obs": torch.zeros(*shape, everyone.obs_size),
        "pixels": torch.zeros(*shape, everyone.image_bytes, dtype=torch.uint8),
        "present": torch.ones(shape, dtype=torch.bool),
        "action_mask": torch.ones(*shape, everyone.action_width, everyone.choices, dtype=torch.bool),
        "memory": torch.zeros(*shape, memory_size),
    }
    return {name: tensor for name, tensor in inputs.items() if tensor.numel()}


class _ActionSpaces(nn.Module):
    """The action spaces of a group's agents, as tensors."""

    real: Tensor
    ranges: Tensor

    def __init__(self, group: Group) -> None:
        super().__init__()
        ranges = np.zeros((4, len(group.agents), group.action_width), np.float32)
        for member, agent in enumerate(group.agents):
            ranges[:, member, : agent.actions.width] = agent.actions.ranges()
        self.register_buffer("ranges", torch.tensor(ranges))
        self.register_buffer("real", torch.tensor(group.real_actions))

    def legal(self, rows: Batch[Tensor]) -> Tensor:
        """The group's mask `[B, N, K, A]`, cut from the team's, with padding forbidden."""
        width, choices = self.real.shape[1:]
        if "action_mask" in rows and choices:
            return rows["action_mask"][:, :, :width, :choices] & self.real
        return self.real.expand(rows["present"].shape[0], -1, -1, -1)

    def forward(self, actions: Tensor) -> Tensor:
        """A policy's actions `[B, N, K]`, scaled and clipped to the env's own ranges."""
        centre, scale, low, high = self.ranges
        return torch.minimum(torch.maximum(centre + scale * actions, low), high)


class _GruStep(nn.Module):
    """One step of a GRU in plain operations, which export at any batch size."""

    def __init__(self, gru: nn.GRU) -> None:
        super().__init__()
        self.weights = nn.ParameterList(gru.parameters())

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, as both the output and the state, like `nn.GRU`."""
        given = nn.functional.linear(inputs, self.weights[0], self.weights[2]).chunk(3, -1)
        kept = nn.functional.linear(state, self.weights[1], self.weights[3]).chunk(3, -1)
        reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
        state = (1 - update) * (given[2] + reset * kept[2]).tanh() + update * state
        return state, state
