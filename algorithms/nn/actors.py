"""The built-in policies: a group's network, and the rule that turns its outputs into actions."""

import math
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.distributions import (
    FORBIDDEN,
    Categorical,
    Distribution,
    Gaussian,
    Hybrid,
    masked_argmax,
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
from marl.algorithms.nn.small_batches import (
    SmallBatchStep,
    epsilon_greedy,
    sample_categorical,
    sample_gaussian,
)
from marl.config.architecture import Architecture
from marl.envs.specs.groups import Group
from marl.errors import ConfigError
from marl.sampling.acting import Answer, Decision, Exploration, NoiseGenerator, Policy
from marl.sampling.batch import Batch
from marl.schema.values import scheduled

FIRST_LOG_STD = -0.5
LOG_STD_BOOST = 3.0  # below FIRST_LOG_STD, the log standard deviation moves 1 + this times as fast


class Actor(Policy):
    """The base of the built-in policies: one network for a group's agents, and a scale for its rewards.

    To change the network, set `network_class` to a subclass of `SharedNetwork`.
    """

    network_class: ClassVar[type[SharedNetwork]] = SharedNetwork
    value_offset: Tensor  # with `center_values`, a scalar that is added to all the group's Q-values

    def __init__(
        self,
        group: Group,
        architecture: Architecture,
        more_outputs: int = 0,
        joint: JointChoices | None = None,
    ) -> None:
        super().__init__(group, architecture)
        self.joint = joint
        self.shape = (1, joint.count) if joint else (group.action_width, max(group.choices, 1))  # K and A
        outputs, predicted = math.prod(self.shape) + more_outputs, feedback_size(group, architecture)
        self.network = agent_network(
            group, outputs, architecture, predicted=predicted, kind=self.network_class
        )
        self.memory_size = self.network.memory_size
        self.reward_scale = RewardScale()
        self.register_buffer("value_offset", torch.zeros(()))
        for network in self.network.modules():
            if isinstance(network, SharedNetwork):
                start_near_zero(network.head)

    def act(self, obs: Batch[Tensor], memory: Tensor, generator: NoiseGenerator | None) -> Decision:
        outputs, memory = self.network.step(obs | {"memory": memory})
        actions, columns = self.choose(self._action_scores(outputs), obs["action_mask"], generator)
        return Decision(actions, memory, columns)

    def choose(
        self, scores: Tensor, legal: Tensor, generator: NoiseGenerator | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The actions `[B, N, K]` for the network's scores `[B, N, K, A]`, and the columns to store."""
        if generator is None:
            return self.distribution(scores, legal).mode(), {}
        actions, log_prob = self.distribution(scores, legal).sample(generator)
        return actions, {"log_prob": log_prob}

    def distribution(self, scores: Tensor, legal: Tensor) -> Distribution:
        """The distribution over actions that scores and a mask `[..., N, K, A]` stand for."""
        return Categorical(scores, legal)

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        """The network's outputs as a score for each option, `[..., N, K, A]`; FORBIDDEN for illegal ones."""
        return outputs.unflatten(-1, self.shape).where(legal_actions(rows), FORBIDDEN)

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        super().update_normalizers(stream)
        self.network.update_normalizers(stream)

    def _scores_in_numpy(self, seen: dict[str, np.ndarray]) -> np.ndarray | None:
        """`_action_scores` of the network's outputs, if the network is plain and the batch is small."""
        if not (self._numpy_step and self._numpy_step.takes(seen["present"])):
            return None
        outputs = self._numpy_step(seen["obs"], seen["present"])
        return outputs[..., : math.prod(self.shape)].reshape(*outputs.shape[:-1], *self.shape)

    @cached_property
    def _numpy_step(self) -> SmallBatchStep | None:
        is_built_in = type(self) in (QActor, StochasticActor)  # a subclass may act otherwise
        return SmallBatchStep(self.network) if is_built_in and SmallBatchStep.suits(self.network) else None

    def _action_scores(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(-1, self.shape)


class QActor(Actor):
    """Acts epsilon-greedily on Q-values, or on a softmax of them.

    The network's values leave out `value_offset`, and advantage learning stretches small gaps to the best
    action by 1 / (1 - `advantage_learning`). `true_values` undoes both.
    """

    _kind = "q"
    is_stochastic = False
    settings: Any  # QSettings
    advantage_learning: Tensor
    advantage_clip: Tensor  # 0 if there is none

    def __init__(self, group: Group, architecture: Architecture) -> None:
        for agent, continuous in zip(group.agents, group.continuous, strict=True):
            if continuous.any():
                raise ConfigError(
                    f"QMIX, VDN and DQN need discrete actions, but {agent.name} has continuous actions. "
                    "Use ppo, mappo or masac."
                )
        joint = JointChoices(group) if group.action_width > 1 else None
        super().__init__(group, architecture, int(architecture["dueling"]), joint)
        self._dueling = architecture["dueling"]
        self.register_buffer("advantage_learning", torch.zeros(()))
        self.register_buffer("advantage_clip", torch.zeros(()))

    def choose(
        self, scores: Tensor, legal: Tensor, generator: NoiseGenerator | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        legal = self.joint.mask(legal) if self.joint else legal
        if generator is None or self.settings is None:
            actions = masked_argmax(scores, legal)
        else:
            if temperature := self._temperature(generator.env_steps):
                scores = scores + temperature * generator.gumbel(scores)
            explores = generator.uniform(scores[..., :1]) < self.epsilon(generator.env_steps)
            # The best of random scores is a uniform choice among the legal actions.
            actions = masked_argmax(generator.uniform(scores).where(explores, scores), legal)
        return self.joint.split(actions) if self.joint else actions, {}

    def explore_in_numpy(
        self, seen: dict[str, np.ndarray], memory: np.ndarray, explore: Exploration
    ) -> Answer | None:
        if not self.settings or self.joint or (values := self._scores_in_numpy(seen)) is None:
            return None
        epsilon, temperature = self.epsilon(explore.env_steps), self._temperature(explore.env_steps)
        actions = epsilon_greedy(values, seen["action_mask"], epsilon, temperature, explore.rng)
        return Answer(actions, memory, {})

    def epsilon(self, env_steps: int) -> float:
        """The chance of a random action."""
        return scheduled(self.settings.epsilon, env_steps) if self.settings else 0.0

    def _temperature(self, env_steps: int) -> float:
        """The softmax's temperature for the network's values, whose gaps advantage learning stretches."""
        settings = self.settings
        return scheduled(settings.softmax_temperature, env_steps) / (1 - settings.advantage_learning)

    def true_values(self, scores: Tensor, offset_share: float) -> Tensor:
        """Q-values in the env's units of reward, from `scores` and an agent's share of `value_offset`."""
        gaps = (scores.amax(-1, keepdim=True) - scores).where(scores > FORBIDDEN, 0)
        gaps = gaps.minimum(self.advantage_clip).where(self.advantage_clip > 0, gaps)
        values = scores + self.advantage_learning * gaps + offset_share * self.value_offset
        return values * self.reward_scale.size

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        rows = self.as_one_choice(rows)
        return super().scores(self.values(outputs, rows), rows)

    def as_one_choice(self, rows: Batch[Tensor]) -> Batch[Tensor]:
        """Where an agent makes several choices, the rows with masks and actions over their combinations."""
        if self.joint is None:
            return rows
        rows = rows | {"action_mask": self.joint.mask(rows["action_mask"])}
        if "action" in rows:
            rows["action"] = self.joint.join(rows["action"])
        return rows

    def values(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        """Q-values `[..., N, A]`, of illegal actions too, for rows that `as_one_choice` gave.

        With a dueling head (Wang et al. 2016), Q = V + A - mean(A), the mean being over legal actions.
        """
        if self._dueling:
            advantage, value, legal = outputs[..., :-1], outputs[..., -1:], legal_actions(rows).squeeze(-2)
            mean = advantage.where(legal, 0).sum(-1, keepdim=True) / legal.sum(-1, keepdim=True).clamp(min=1)
            outputs = value + advantage - mean
        return outputs

    def _action_scores(self, outputs: Tensor) -> Tensor:
        # A dueling head's last output is the same for every action, so it cannot change the choice.
        return super()._action_scores(outputs[..., :-1] if self._dueling else outputs)


class StochasticActor(Actor):
    """Samples from the distribution that suits the group's actions: categorical, Gaussian or hybrid.

    The Gaussian has a learned log standard deviation, which does not depend on the observation.
    """

    _kind = "stochastic"
    continuous: Tensor
    log_std_boost: Tensor  # saved with the weights, since the first release trained without it

    def __init__(self, group: Group, architecture: Architecture) -> None:
        super().__init__(group, architecture)
        self._has_choices = group.choices > 0
        self.register_buffer("continuous", torch.tensor(group.continuous), persistent=False)
        shape = (identities(len(group.agents), architecture), group.action_width)
        self.log_std = None if group.is_discrete else nn.Parameter(torch.full(shape, FIRST_LOG_STD))
        self.register_buffer("log_std_boost", torch.tensor(LOG_STD_BOOST))
        first_means = np.zeros((len(group.agents), *self.shape), np.float32)
        for own, agent in zip(first_means, group.agents, strict=True):
            own[: agent.actions.width, 0] = agent.actions.starts()
        heads = [each.head for each in self.network.modules() if isinstance(each, SharedNetwork)]
        for head, means in zip(heads, np.split(first_means, len(heads)), strict=True):
            head.bias.data += torch.from_numpy(means.mean(0)).flatten()

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        return super().scores(outputs, rows) if self._has_choices else outputs

    def distribution(self, scores: Tensor, legal: Tensor) -> Distribution:
        choices = Categorical(scores, legal)
        if self.log_std is None:
            return choices
        # An entry's first score is its mean.
        values = Gaussian(scores[..., 0], self._log_std(), self.continuous)
        return Hybrid(choices, values) if self._has_choices else values

    def likelihood(self, outputs: Tensor, rows: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        """The log-probability of each agent's action under the network's `outputs`, and the entropy."""
        distribution = self.distribution(self._action_scores(outputs), legal_actions(rows))
        return distribution.likelihood(taken_actions(rows))

    def explore_in_numpy(
        self, seen: dict[str, np.ndarray], memory: np.ndarray, explore: Exploration
    ) -> Answer | None:
        is_hybrid = self._has_choices and self.log_std is not None
        if is_hybrid or (scores := self._scores_in_numpy(seen)) is None:
            return None
        if self._has_choices:
            actions, log_prob = sample_categorical(scores, seen["action_mask"], explore.rng)
        else:
            actions, log_prob = sample_gaussian(scores[..., 0], self._log_std(), self.continuous, explore.rng)
        return Answer(actions, memory, {"log_prob": log_prob})

    def _log_std(self) -> Tensor:
        """The parameter, with its distance below the first value stretched.

        It must shrink faster than a weight moves, or clipped samples push the mean to the bounds. A higher
        learning rate would also let the entropy bonus inflate it as fast, so only this side is boosted.
        """
        assert self.log_std is not None
        return self.log_std + self.log_std_boost * (self.log_std - FIRST_LOG_STD).clamp(max=0)


def legal_actions(rows: Batch[Tensor]) -> Tensor:
    """The mask of legal options, `[..., N, K, A]`. For an absent agent, only option 0 is legal."""
    mask = rows["action_mask"]
    first = torch.arange(mask.shape[-1], device=mask.device) == 0
    return torch.where(rows["present"][..., None, None], mask, first)


def taken_actions(rows: Batch[Tensor]) -> Tensor:
    """The actions `[B, T, N, K]`, with 0 wherever none was taken."""
    return rows["action"].where((rows["present"] & rows["acted"]).unsqueeze(-1), 0)
