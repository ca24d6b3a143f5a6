"""The interface of a policy, and running a team's policies on the sampler's NumPy arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl.config.architecture import Architecture
from marl.devices.transfer import all_to_host, to_device
from marl.envs.specs.encoding import ObsBatch, random_actions
from marl.envs.specs.groups import Group, Team
from marl.errors import ConfigError
from marl.sampling.batch import Batch

OBSERVED = ("obs", "pixels", "present", "action_mask")  # what a policy is given


class Exploration(NamedTuple):
    """How a team explores."""

    rng: np.random.Generator
    env_steps: int  # of the whole run, for schedules
    uniform: bool = False  # ignore the policy altogether


@dataclass
class NoiseGenerator:
    """Random numbers for a policy that explores. Each method returns the shape and device of `like`.

    They come from NumPy's `rng`, so a seed gives the same numbers on any device. Without one, as in an
    exported policy, they come from torch. `env_steps` counts the whole run's, for schedules.
    """

    rng: np.random.Generator | None = None
    env_steps: int = 0

    def uniform(self, like: Tensor) -> Tensor:
        """Uniform noise from 0 to 1."""
        if self.rng is None:
            return torch.rand_like(like, dtype=torch.float32)
        return self._beside(like, self.rng.random(like.shape))

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal noise."""
        if self.rng is None:
            return torch.randn_like(like, dtype=torch.float32)
        return self._beside(like, self.rng.standard_normal(like.shape))

    def gumbel(self, like: Tensor) -> Tensor:
        """Standard Gumbel noise. The argmax of logits plus this is a sample from their softmax."""
        if self.rng is None:
            return -(-self.uniform(like).clamp(1e-30, 1 - 1e-7).log()).log()
        return self._beside(like, self.rng.gumbel(size=like.shape))

    @staticmethod
    def _beside(like: Tensor, noise: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(noise.astype(np.float32)), like.device)


class Decision(NamedTuple):
    """What `Policy.act` returns.

    Attributes:
        actions: `[B, N, K]`: the index of each choice's option, and each continuous value on a scale where
            its Box runs from -1 to 1. Those of absent agents are ignored.
        memory: `[B, N, memory_size]`, which the next step is given.
        columns: More tensors `[B, N, ...]` to store with this step. The loss finds them in its rows, under
            the same names. PPO needs `log_prob`.
    """

    actions: Tensor
    memory: Tensor
    columns: Mapping[str, Tensor] = MappingProxyType({})


class Answer(NamedTuple):
    """A `Decision` as NumPy arrays."""

    actions: np.ndarray
    memory: np.ndarray
    columns: dict[str, np.ndarray]


class Policy(nn.Module):
    """Chooses the actions of one group's N agents, in B envs at once. A subclass implements `act`.

    It is built from the `group`, which describes the agents' spaces, and the run's `architecture`, which is
    `model_config` as a dict. A checkpoint holds both, and the policy's parameters and buffers.

    Attributes:
        memory_size: How many numbers each agent carries from step to step. An episode starts with zeros.
        is_stochastic: Whether its noise is part of the policy, so that a trained one may do better by
            sampling. If the noise is only for exploring, as in Q-learning, a trained one is always greedy.
        settings: The run's settings, while it trains. None in a policy that was loaded to act.
    """

    memory_size = 0
    is_stochastic: ClassVar[bool] = True
    settings: Any = None
    samples = False  # whether, once loaded, it is given a generator
    met_masks: Tensor  # above 0 once a mask has forbidden an action, so that it must not act without masks

    def __init__(self, group: Group, architecture: Architecture) -> None:
        super().__init__()
        self.register_buffer("met_masks", torch.zeros(()))
        self._action_width, self._real_options = group.action_width, int(group.real_actions.sum())

    def act(self, obs: Batch[Tensor], memory: Tensor, generator: NoiseGenerator | None) -> Decision:
        """Chooses one step's actions.

        Args:
            obs: `obs` `[B, N, D]`, `pixels` `[B, N, P]`, `present` `[B, N]` and `action_mask` `[B, N, K, A]`.
            memory: `[B, N, memory_size]`, from the previous step's `Decision`.
            generator: The source of all noise, or None to act greedily.
        """
        raise NotImplementedError

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        """Updates any running statistics from newly sampled rows `[R, N, ...]`. The learner calls it."""
        forbids = stream["action_mask"].flatten(-3).sum(-1) < self._real_options
        self.met_masks.copy_(self.met_masks.maximum(forbids.any()))

    @classmethod
    def stored_name(cls) -> str:
        """What a checkpoint calls this class: the kind of a built-in policy, or else the class's name."""
        return vars(cls).get("_kind", cls.__name__)

    def explore_in_numpy(
        self, seen: dict[str, np.ndarray], memory: np.ndarray, explore: Exploration
    ) -> Answer | None:
        """A shortcut of the built-in policies: what `act` would decide, or None to have `act` called."""
        return None

    def checked_act(self, obs: Batch[Tensor], memory: Tensor, generator: NoiseGenerator | None) -> Decision:
        """Calls `act`, and raises a ConfigError if the result has the wrong form."""
        decision, shape = self.act(obs, memory, generator), tuple(obs["present"].shape)
        if not isinstance(decision, Decision):
            problem = f"it must return a Decision, not a {type(decision).__name__}"
        elif decision.actions.shape != (wanted := (*shape, self._action_width)):
            problem = (
                f"actions must be [B, N, K], which is {list(wanted)}, not {list(decision.actions.shape)}"
            )
        elif decision.memory.shape != memory.shape:
            problem = f"memory must keep its shape {list(memory.shape)}, not {list(decision.memory.shape)}"
        elif wrong := [name for name, column in decision.columns.items() if column.shape[:2] != shape]:
            problem = f"the column {wrong[0]!r} must be [B, N, ...], with B and N of {list(shape)}"
        elif taken := decision.columns.keys() & Batch.__annotations__.keys() - {"log_prob"}:
            problem = f"marl has a column {min(taken)!r} of its own. Choose another name"
        else:
            return decision
        raise ConfigError(f"{type(self).__name__}.act: {problem}.")


Chosen = dict[str, np.ndarray]  # what `TeamActor.act` returns


class Request(NamedTuple):
    """A policy, and the arrays on which it is to act."""

    actor: Policy
    seen: dict[str, np.ndarray]
    memory: np.ndarray
    explore: Exploration | None


def act_together(requests: Sequence[Request]) -> list[Answer]:
    """Runs several policies, and gives absent agents action 0. The host waits for a GPU only once."""
    results = [_decide(*request) for request in requests]
    decisions = [each for each in results if isinstance(each, Decision)]
    tensors = [tensor for each in decisions for tensor in (each.actions, each.memory, *each.columns.values())]
    on_host = all_to_host(tensors) if tensors else []  # there are none if all have acted in NumPy
    arrays, answers = (tensor.numpy(force=True) for tensor in on_host), []
    for request, result in zip(requests, results, strict=True):
        if isinstance(result, Decision):  # a column is copied, since it may be a view of the policy's state
            result = Answer(
                next(arrays), next(arrays), {name: next(arrays).copy() for name in result.columns}
            )
        answers.append(Answer(result.actions * request.seen["present"][..., None], *result[1:]))
    return answers


def _decide(
    policy: Policy, seen: dict[str, np.ndarray], memory: np.ndarray, explore: Exploration | None
) -> Decision | Answer:
    if explore and (answer := policy.explore_in_numpy(seen, memory, explore)):
        return answer
    device = policy.met_masks.device
    with torch.inference_mode():
        obs: Any = {name: to_device(torch.from_numpy(seen[name]), device) for name in OBSERVED}
        generator = NoiseGenerator(explore.rng, explore.env_steps) if explore else None
        return policy.checked_act(obs, to_device(torch.from_numpy(memory), device), generator)


class TeamActor:
    """All the groups' policies. `fixed` ones act as they were saved. A group with none plays at random."""

    def __init__(
        self, team: Team, learning: Mapping[str, Policy], fixed: Mapping[str, Policy], seed: int = 0
    ) -> None:
        self._team, self.learning, self._actors = team, learning, {**learning, **fixed}
        self.rng = np.random.default_rng([seed, 2])
        self._dtype = np.int64 if team.everyone.is_discrete else np.float32

    def blank_memory(self, envs: int) -> np.ndarray:
        """The memory `[E, N, H]` at the start of an episode."""
        size = max((actor.memory_size for actor in self._actors.values()), default=0)
        return np.zeros((envs, len(self._team.agents), size), np.float32)

    def act(self, obs_batch: ObsBatch, memory: np.ndarray, explore: Exploration | None) -> Chosen:
        """The whole team's `action` `[E, N, K]`, `log_prob` `[E, N]` and next `memory` `[E, N, H]`.

        Each other column that a group's policy returns is named `GROUP/NAME`, and has only its agents.
        """
        shape = obs_batch.present.shape
        actions = np.zeros((*shape, self._team.everyone.action_width), self._dtype)
        log_probs, remembered = np.zeros(shape, np.float32), np.zeros_like(memory)
        chosen, requests, groups = {"action": actions, "log_prob": log_probs, "memory": remembered}, [], []
        for group in self._team.groups:
            own, width, seen = group.index, group.action_width, obs_batch.of(group)
            actor, exploring = self._actors.get(group.name), explore
            if group.name not in self.learning:
                exploring = Exploration(self.rng, 0) if actor and actor.samples else None
            if actor is None or (exploring and exploring.uniform):
                actions[:, own, :width] = random_actions(group, seen["action_mask"], self.rng)
            else:
                requests.append(Request(actor, seen, memory[:, own, : actor.memory_size], exploring))
                groups.append(group)
        for group, request, answer in zip(groups, requests, act_together(requests), strict=True):
            own, width, size = group.index, group.action_width, request.actor.memory_size
            actions[:, own, :width], remembered[:, own, :size] = answer.actions, answer.memory
            log_probs[:, own] = answer.columns.pop("log_prob", 0)
            chosen |= {f"{group.name}/{name}": column for name, column in answer.columns.items()}
        return chosen
