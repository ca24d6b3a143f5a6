"""Mixers: from the agents' action values `[..., B, T, N]` to the values that are fitted to returns."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from marl.algorithms.nn.actors import legal_actions
from marl.algorithms.nn.distributions import FORBIDDEN
from marl.algorithms.nn.encoders import StateEncoder
from marl.algorithms.nn.networks import start_near_zero
from marl.algorithms.nn.normalizers import NormalizedActivation
from marl.config.architecture import Architecture
from marl.envs.registry import find_callable
from marl.envs.specs.groups import Group
from marl.errors import ConfigError
from marl.sampling.batch import Batch

SKIPPED_SCALE = 1 / 8  # of QMIX's mixing network beside the skip connection, so that it starts near VDN


class Mixer(nn.Module):
    """The identity, for DQN: every agent's own value is fitted, `[B, T, N]`.

    An absent agent's value is fitted too, and learns what its team goes on to earn.
    """

    uses_state = False

    def with_choices(self, rows: Batch[Tensor], all_values: Tensor, *actions: Tensor) -> Batch[Tensor]:
        """Adds any columns that this mixer needs from `all_values` `[B, T, N, A]` and the `actions` mixed."""
        return rows

    def forward(self, values: Tensor, rows: Batch[Tensor]) -> Tensor:
        """Mixes the Q-values `[..., B, T, N]` of the agents' actions into the values that are fitted."""
        return values

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        """Updates any normalisers from newly sampled rows."""


class SumMixer(Mixer):
    """VDN (Sunehag et al. 2018): the sum over the agents that act or wait, `[B, T, 1]`."""

    def forward(self, values: Tensor, rows: Batch[Tensor]) -> Tensor:
        return values.where(rows.get("seen", rows["present"]), 0).sum(-1, keepdim=True)


class MonotonicMixer(Mixer):
    """QMIX (Rashid et al. 2018): a network whose non-negative weights come from the state, `[B, T, 1]`.

    With `mixer_skip`, the sum of the agents' values is added. The mixer then cannot ignore an agent, whose
    values would drift while no reward arrives, until their noise ended its exploration.
    """

    uses_state = True
    has_skip: Tensor  # 0 or 1; saved with the weights, so a mixer that was trained without it stays so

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
        self.register_buffer("has_skip", torch.tensor(float(architecture.get("mixer_skip", False))))
        start_near_zero(self.from_state, outputs=width)
        start_near_zero(self.last_bias)

    def forward(self, values: Tensor, rows: Batch[Tensor]) -> Tensor:
        first_bias, *codes = self.from_state(self.state(rows).flatten(0, -2)).split(self._sizes, 1)
        first, last, bias = map(self.activation, codes)
        seen = rows.get("seen", rows["present"])
        own = values.where(seen, 0).reshape(-1, len(bias), values.shape[-1], 1)  # [..., B * T, N, 1]
        weights = self.first_weights(first).abs().view(*own.shape[1:3], -1)  # [B * T, N, width]
        hidden = nn.functional.elu((own * weights).sum(-2) + first_bias)
        mixed = torch.sum(hidden * self.last_weights(last).abs(), -1, keepdim=True)
        total = mixed.lerp(own.sum(-2) + SKIPPED_SCALE * mixed, self.has_skip) + self.last_bias(bias)
        return total.view(*values.shape[:-1], 1)

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        self.state.update_normalizers(stream)


class UserMixer(Mixer):
    """The user's mixer. `build(agents, state_size)` makes a module from `values` and `state` to `[B, T]`."""

    uses_state = True

    def __init__(
        self, build: Callable[..., nn.Module], group: Group, architecture: Architecture, actions: int
    ) -> None:
        super().__init__()
        if isinstance(build, nn.Module):
            raise ConfigError(f"mixer: give the class {type(build).__name__}, not an instance of it.")
        self.state = StateEncoder(group, architecture["mixing_embed_dim"], architecture)
        signature, self._actions = inspect.signature(build), actions
        more = {"actions": actions} if "actions" in signature.parameters else {}
        try:
            signature.bind(len(group.agents), self.state.size, **more)
        except TypeError as error:
            raise ConfigError(f"mixer: it must be made as Mixer(agents, state_size): {error}.") from None
        self.network = build(len(group.agents), self.state.size, **more)
        if not isinstance(self.network, nn.Module):
            raise ConfigError(f"mixer: it must be a torch.nn.Module, not a {type(self.network).__name__}.")
        self._inputs = {"best", "taken", "present"} & inspect.signature(
            self.network.forward
        ).parameters.keys()

    def with_choices(self, rows: Batch[Tensor], all_values: Tensor, *actions: Tensor) -> Batch[Tensor]:
        if "best" in self._inputs:
            rows = rows | {"best": all_values.where(legal_actions(rows)[..., 0, :], FORBIDDEN).amax(-1)}
        return rows | {"taken": torch.cat(actions)} if "taken" in self._inputs else rows

    def forward(self, values: Tensor, rows: Batch[Tensor]) -> Tensor:
        copies = len(values) if values.ndim == 4 else 1  # several sets of values go as one larger batch
        state, seen = self.state(rows), rows.get("seen", rows["present"])
        own, present = values.where(seen, 0).flatten(0, -3), rows["present"].repeat(copies, 1, 1)
        more = {"present": present} if "present" in self._inputs else {}
        if "best" in self._inputs:  # for an absent agent, the best value is its only one
            more["best"] = rows["best"].repeat(copies, 1, 1).where(present, own)
        if "taken" in self._inputs:
            options = torch.arange(self._actions, device=own.device)
            more["taken"] = ((rows["taken"] == options) & present.unsqueeze(-1)).to(own.dtype)
        total = self.network(own, state.repeat(copies, 1, 1), **more)
        if not isinstance(total, Tensor) or total.shape not in (own.shape[:2], (*own.shape[:2], 1)):
            found = list(total.shape) if isinstance(total, Tensor) else f"a {type(total).__name__}"
            raise ConfigError(
                f"mixer: for values {list(own.shape)}, forward must return [B, T], which is "
                f"{list(own.shape[:2])}, not {found}."
            )
        return total.reshape(*values.shape[:-1], 1)

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        self.state.update_normalizers(stream)


def build_mixer(
    chosen: str | Callable[..., nn.Module] | None, group: Group, architecture: Architecture, actions: int
) -> Mixer:
    """The mixer that a `mixer` setting stands for. Each agent has this many `actions`."""
    if chosen is None:
        return Mixer()
    if chosen == "vdn":
        return SumMixer()
    if chosen == "qmix":
        return MonotonicMixer(group, architecture)
    return UserMixer(find_callable(chosen, "mixer"), group, architecture, actions)
