"""What acts: a group's network, and its way of turning outputs into actions."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.distributions import (
    FORBIDDEN,
    Array,
    Categorical,
    Gaussian,
    Hybrid,
    Sample,
    SquashedGaussian,
)
from marl.algorithms.nn.joint_choices import JointChoices
from marl.algorithms.nn.networks import (
    SharedNetwork,
    agent_network,
    feedback_size,
    identities,
    start_near_zero,
)
from marl.algorithms.nn.normalizers import RewardScale
from marl.algorithms.nn.small_batches import SmallBatchStep
from marl.config.algorithm_settings import QSettings
from marl.config.architecture import Architecture
from marl.devices.transfer import all_to_host, to_device
from marl.envs.specs.encoding import random_choices
from marl.envs.specs.groups import Group
from marl.errors import ConfigError
from marl.sampling.acting import Exploration
from marl.sampling.batch import Batch, map_columns
from marl.schema.values import scheduled

Distribution = Categorical[Array] | Gaussian[Array] | SquashedGaussian[Array] | Hybrid[Array]
FIRST_LOG_STD = -0.5


class Actor(nn.Module):
    """A group's policy. Its noise comes from the runner's NumPy generator, so a seed repeats anywhere."""

    level: Tensor  # what all the group's values share, with `center_values`
    samples = False  # whether, restored, it acts by sampling
    met_masks: Tensor  # above 0 once a mask has forbidden it an action, so that it must not act without

    def __init__(
        self, group: Group, architecture: Architecture, more_outputs: int, joint: JointChoices | None
    ) -> None:
        super().__init__()
        self.joint = joint
        self.shape = (1, joint.count) if joint else (group.action_width, max(group.choices, 1))
        outputs, predicted = math.prod(self.shape) + more_outputs, feedback_size(group, architecture)
        self.network = agent_network(group, outputs, architecture, predicted=predicted)
        self.memory_size = self.network.memory_size
        self.reward_scale = RewardScale()
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("met_masks", torch.zeros(()))
        self._options = int(group.real_actions.sum())
        for network in self.network.modules():
            if isinstance(network, SharedNetwork):
                start_near_zero(network.head)

    def update_normalizers(self, stream: Batch[Tensor], rewards_too: bool) -> None:
        """Updates the normalisers from newly sampled rows."""
        self.network.update_normalizers(stream)
        forbids = stream["action_mask"].flatten(-3).sum(-1) < self._options
        self.met_masks.copy_(self.met_masks.maximum(forbids.any()))
        if rewards_too:
            self.reward_scale.update(stream["reward"], stream["acted"])

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        """The network's outputs as a score for each option, `[..., N, K, A]`; FORBIDDEN for illegal ones."""
        return outputs.unflatten(-1, self.shape).where(legal_actions(rows), FORBIDDEN)

    def distribution(self, scores: Array, legal: Array) -> Distribution[Array]:
        """The distribution over actions that scores and a mask `[..., N, K, A]` stand for."""
        return Categorical(scores, legal)

    @property
    def is_on_gpu(self) -> bool:
        """Whether its weights are."""
        return not self.level.is_cpu

    def start(self, seen: dict[str, np.ndarray], memory: np.ndarray) -> list[Tensor]:
        """The outputs, the next memory and what exploring reads of the weights. It waits for none of them."""
        rows = Batch(obs=seen["obs"], pixels=seen["pixels"], present=seen["present"], memory=memory)
        with torch.inference_mode():
            tensors = map_columns(lambda array: to_device(torch.from_numpy(array), self.level.device), rows)
            return [*self.network.step(tensors), self._exploration_weights()]

    def act(
        self,
        seen: dict[str, np.ndarray],
        memory: np.ndarray,
        explore: Exploration | None,
        started: list[Tensor] | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Actions `[E, N, K]`, their log-probabilities and the next memory. Greedy unless `explore`."""
        present = seen["present"]
        # Greedy play stays in torch, so that it is the exported policy's to the last bit.
        if explore and self._small_batch_step and self._small_batch_step.takes(present):
            outputs, weights = self._small_batch_step(seen["obs"], present), self._exploration_weights()
        else:
            *tensors, weights = all_to_host(started or self.start(seen, memory))
            outputs, memory = (each.numpy() for each in tensors)
        scores = self._action_scores(outputs)
        legal = self.joint.mask_array(seen["action_mask"]) if self.joint else seen["action_mask"]
        if explore is None:
            actions, log_probs = self.distribution(scores, legal).mode(), np.zeros(present.shape)
        else:
            actions, log_probs = self._explore(scores, legal, weights, explore)
        if self.joint:
            actions = self.joint.split_array(actions)
        return actions * present[..., None], log_probs, memory

    def saved_actions(self, outputs: Tensor, legal: Tensor) -> Tensor:
        """What it chooses outside training, `[B, N, K]`, in torch operations that can be exported."""
        if self.joint:
            legal = self.joint.mask(legal)
        distribution = self.distribution(self._action_scores(outputs), legal)
        actions = (distribution.perturbed() if self.samples else distribution).mode()
        return self.joint.split(actions) if self.joint else actions

    @cached_property
    def _small_batch_step(self) -> SmallBatchStep | None:
        return SmallBatchStep(self.network) if SmallBatchStep.suits(self.network) else None

    def _action_scores(self, outputs: Array) -> Array:
        # A dueling head's last output is the same for every action, so it cannot change the choice.
        return outputs[..., : math.prod(self.shape)].reshape(*outputs.shape[:-1], *self.shape)

    def _exploration_weights(self) -> Tensor:
        """What `_explore` gets, on the host, as `weights`."""
        return self.level  # which nothing reads

    def _explore(
        self, scores: np.ndarray, legal: np.ndarray, weights: Tensor, explore: Exploration
    ) -> Sample:
        return self.distribution(scores, legal).sample(explore.rng)


class QActor(Actor):
    """Acts epsilon-greedily on action values, or on a softmax of them.

    Those leave out the `level`, and their gaps to the best are widened by 1 / (1 - `advantage_learning`).
    """

    advantage_learning: Tensor

    def __init__(self, group: Group, architecture: Architecture, settings: QSettings | None = None) -> None:
        for agent, continuous in zip(group.agents, group.continuous, strict=True):
            if continuous.any():
                raise ConfigError(
                    f"QMIX, VDN and DQN need discrete actions, but {agent.name} has continuous actions. "
                    "Use ppo, mappo or masac."
                )
        joint = JointChoices(group) if group.action_width > 1 else None
        super().__init__(group, architecture, int(architecture["dueling"]), joint)
        self._settings, self._dueling = settings, architecture["dueling"]
        self.register_buffer("advantage_learning", torch.zeros(()))

    def epsilon(self, env_steps: int) -> float:
        """The chance of a random action."""
        return scheduled(self._settings.epsilon, env_steps) if self._settings else 0.0

    def true_values(self, scores: Tensor, level_share: float) -> Tensor:
        """Action values in the env's units of reward, from `scores` and an agent's share of the level."""
        gaps = (scores.amax(-1, keepdim=True) - scores).where(scores > FORBIDDEN, 0)
        return (scores + self.advantage_learning * gaps + level_share * self.level) * self.reward_scale.size

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        rows = self.as_one_choice(rows)
        return super().scores(self.values(outputs, rows), rows)

    def as_one_choice(self, rows: Batch[Tensor]) -> Batch[Tensor]:
        """The rows with masks and any actions over combinations, where an agent makes several choices."""
        if self.joint is None:
            return rows
        rows = rows | {"action_mask": self.joint.mask(rows["action_mask"])}
        if "action" in rows:
            rows["action"] = self.joint.join(rows["action"])
        return rows

    def values(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        """Action values `[..., N, A]`, of illegal actions too, for rows `as_one_choice`.

        With a dueling head (Wang et al. 2016), Q = V + A - mean(A), the mean being over legal actions.
        """
        if self._dueling:
            advantage, value, legal = outputs[..., :-1], outputs[..., -1:], legal_actions(rows).squeeze(-2)
            mean = advantage.where(legal, 0).sum(-1, keepdim=True) / legal.sum(-1, keepdim=True).clamp(min=1)
            outputs = value + advantage - mean
        return outputs

    def _explore(
        self, scores: np.ndarray, legal: np.ndarray, weights: Tensor, explore: Exploration
    ) -> Sample:
        if self._settings and (temperature := scheduled(self._settings.temperature, explore.env_steps)):
            noise = explore.rng.gumbel(size=scores.shape)
            scores = scores + temperature / (1 - self._settings.advantage_learning) * noise
        best = Categorical(scores, legal).mode()
        at_random = explore.rng.random(best.shape) < self.epsilon(explore.env_steps)
        return np.where(at_random, random_choices(legal, explore.rng), best), np.zeros(scores.shape[:2])


class StochasticActor(Actor):
    """Samples from the distribution that suits the group's actions: categorical, Gaussian or hybrid."""

    continuous: Tensor
    log_std_boost: Tensor

    def __init__(self, group: Group, architecture: Architecture) -> None:
        super().__init__(group, architecture, more_outputs=0, joint=None)
        self._has_choices, self._continuous = group.choices > 0, group.continuous
        self.register_buffer("continuous", torch.tensor(group.continuous), persistent=False)
        shape = (identities(len(group.agents), architecture), group.action_width)
        self.log_std = None if group.is_discrete else nn.Parameter(torch.full(shape, FIRST_LOG_STD))
        # At a weight's pace the spread stays wide for long, and clipping then pushes the mean to the bounds.
        self.register_buffer("log_std_boost", torch.tensor(3.0))
        starts = np.zeros((len(group.agents), *self.shape), np.float32)
        for own, agent in zip(starts, group.agents, strict=True):
            own[: agent.actions.width, 0] = agent.actions.starts()
        heads = [each.head for each in self.network.modules() if isinstance(each, SharedNetwork)]
        for head, served in zip(heads, np.split(starts, len(heads)), strict=True):
            head.bias.data += torch.from_numpy(served.mean(0)).flatten()

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        return super().scores(outputs, rows) if self._has_choices else outputs

    def distribution(self, scores: Array, legal: Array) -> Distribution[Array]:
        return self._distribution(scores, legal, self._exploration_weights())

    def likelihood(self, outputs: Tensor, rows: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        """The log-probability of each agent's action under the network's `outputs`, and the entropy."""
        distribution = self.distribution(outputs.unflatten(-1, self.shape), legal_actions(rows))
        return distribution.likelihood(taken_actions(rows))

    def _exploration_weights(self) -> Tensor:
        if self.log_std is None:
            return super()._exploration_weights()
        return self.log_std + self.log_std_boost * (self.log_std - FIRST_LOG_STD).clamp(max=0)

    def _explore(
        self, scores: np.ndarray, legal: np.ndarray, weights: Tensor, explore: Exploration
    ) -> Sample:
        return self._distribution(scores, legal, weights).sample(explore.rng)

    def _distribution(self, scores: Array, legal: Array, log_std: Tensor) -> Distribution[Array]:
        choices = Categorical(scores, legal)
        if self.log_std is None:
            return choices
        continuous = self.continuous if isinstance(scores, Tensor) else self._continuous
        values = Gaussian(scores[..., 0], log_std, continuous)  # the first score is the mean
        return Hybrid(choices, values) if self._has_choices else values


def legal_actions(rows: Batch[Tensor]) -> Tensor:
    """The mask of legal options, `[..., N, K, A]`. An absent agent may take action 0 alone."""
    mask = rows["action_mask"]
    first = torch.arange(mask.shape[-1], device=mask.device) == 0
    return torch.where(rows["present"][..., None, None], mask, first)


def taken_actions(rows: Batch[Tensor]) -> Tensor:
    """The actions `[B, T, N, K]`, with 0 wherever none was taken."""
    return rows["action"].where((rows["present"] & rows["acted"]).unsqueeze(-1), 0)
