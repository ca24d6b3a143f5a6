"""What acts: a group's network, and its way of turning outputs into actions."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.distributions import FORBIDDEN, Array, Categorical, Gaussian, Hybrid, Sample
from marl.algorithms.nn.joint_choices import JointChoices
from marl.algorithms.nn.networks import SharedNetwork, agent_network, identities, start_near_zero
from marl.algorithms.nn.normalizers import RewardScale
from marl.config.algorithm_settings import SETTINGS, QSettings
from marl.config.architecture import Architecture
from marl.envs.specs.encoding import random_choices
from marl.envs.specs.groups import Group
from marl.errors import ConfigError
from marl.runs.checkpoint import SavedActor
from marl.sampling.acting import Exploration
from marl.sampling.batch import Batch, map_columns
from marl.schema.values import scheduled

Distribution = Categorical[Array] | Gaussian[Array] | Hybrid[Array]
Schedule = float | list[list[float]]


class Actor(nn.Module):
    """A group's policy. Its noise comes from the runner's NumPy generator, so a seed repeats anywhere."""

    def __init__(
        self, group: Group, architecture: Architecture, more_outputs: int, joint: JointChoices | None
    ) -> None:
        super().__init__()
        self.joint = joint
        self.shape = (1, joint.count) if joint else (group.action_width, max(group.choices, 1))
        self.network = agent_network(group, math.prod(self.shape) + more_outputs, architecture)
        self.memory_size = self.network.memory_size
        self.reward_scale = RewardScale()
        for network in self.network.modules():
            if isinstance(network, SharedNetwork):
                start_near_zero(network.head)

    def update_normalizers(self, stream: Batch[Tensor], rewards_too: bool) -> None:
        """Updates the normalisers from newly sampled rows."""
        self.network.update_normalizers(stream)
        if rewards_too:
            self.reward_scale.update(stream["reward"], stream["acted"])

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        """The network's outputs as a score for each option, `[..., N, K, A]`; FORBIDDEN for illegal ones."""
        return outputs.unflatten(-1, self.shape).where(legal_actions(rows), FORBIDDEN)

    def distribution(self, scores: Array, legal: Array) -> Distribution[Array]:
        """The distribution over actions that scores and a mask `[..., N, K, A]` stand for."""
        return Categorical(scores, legal)

    def act(
        self, seen: dict[str, np.ndarray], memory: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Actions `[E, N, K]`, their log-probabilities and the next memory. Greedy unless `explore`."""
        present, device = seen["present"], self.reward_scale.size.device
        rows = Batch(obs=seen["obs"], pixels=seen["pixels"], present=present, memory=memory)
        with torch.inference_mode():
            outputs, state = self.network.step(map_columns(lambda a: torch.from_numpy(a).to(device), rows))
        scores = self._action_scores(outputs.cpu().numpy())
        legal = self.joint.mask_array(seen["action_mask"]) if self.joint else seen["action_mask"]
        if explore is None:
            actions, log_probs = self.distribution(scores, legal).mode(), np.zeros(present.shape)
        else:
            actions, log_probs = self._explore(scores, legal, explore)
        if self.joint:
            actions = self.joint.split_array(actions)
        return actions * present[..., None], log_probs, state.cpu().numpy()

    def greedy_actions(self, outputs: Tensor, legal: Tensor) -> Tensor:
        """What a greedy `act` chooses, `[B, N, K]`, in torch operations that can be exported."""
        if self.joint:
            legal = self.joint.mask(legal)
        actions = self.distribution(self._action_scores(outputs), legal).mode()
        return self.joint.split(actions) if self.joint else actions

    def _action_scores(self, outputs: Array) -> Array:
        # A dueling head's last output is the same for every action, so it cannot change the choice.
        return outputs[..., : math.prod(self.shape)].reshape(*outputs.shape[:-1], *self.shape)

    def _explore(self, scores: np.ndarray, legal: np.ndarray, explore: Exploration) -> Sample:
        return self.distribution(scores, legal).sample(explore.rng)


class QActor(Actor):
    """Acts epsilon-greedily on action values, or on a softmax of them."""

    def __init__(
        self, group: Group, architecture: Architecture, epsilon: Schedule = 0.0, temperature: Schedule = 0.0
    ) -> None:
        for agent, continuous in zip(group.agents, group.continuous, strict=True):
            if continuous.any():
                raise ConfigError(
                    f"QMIX, VDN and DQN need discrete actions, but {agent.name} has continuous actions. "
                    "Use ppo or mappo."
                )
        joint = JointChoices(group) if group.action_width > 1 else None
        super().__init__(group, architecture, int(architecture["dueling"]), joint)
        self._epsilon, self._temperature, self._dueling = epsilon, temperature, architecture["dueling"]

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

    def _explore(self, scores: np.ndarray, legal: np.ndarray, explore: Exploration) -> Sample:
        if temperature := scheduled(self._temperature, explore.env_steps):
            scores = scores + temperature * explore.rng.gumbel(size=scores.shape)
        best = Categorical(scores, legal).mode()
        at_random = explore.rng.random(best.shape) < scheduled(self._epsilon, explore.env_steps)
        return np.where(at_random, random_choices(legal, explore.rng), best), np.zeros(scores.shape[:2])


class StochasticActor(Actor):
    """Samples from the distribution that suits the group's actions: categorical, Gaussian or hybrid."""

    continuous: Tensor

    def __init__(self, group: Group, architecture: Architecture) -> None:
        super().__init__(group, architecture, more_outputs=0, joint=None)
        self._has_choices, self._continuous = group.choices > 0, group.continuous
        self.register_buffer("continuous", torch.tensor(group.continuous), persistent=False)
        shape = (identities(len(group.agents), architecture), group.action_width)
        self.log_std = None if group.is_discrete else nn.Parameter(torch.full(shape, -0.5))

    def scores(self, outputs: Tensor, rows: Batch[Tensor]) -> Tensor:
        return super().scores(outputs, rows) if self._has_choices else outputs

    def distribution(self, scores: Array, legal: Array) -> Distribution[Array]:
        choices = Categorical(scores, legal)
        if self.log_std is None:
            return choices
        continuous = self.continuous if isinstance(scores, Tensor) else self._continuous
        values = Gaussian(scores[..., 0], self.log_std, continuous)  # the first score is the mean
        return Hybrid(choices, values) if self._has_choices else values

    def likelihood(self, outputs: Tensor, rows: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        """The log-probability of each agent's action under the network's `outputs`, and the entropy."""
        distribution = self.distribution(outputs.unflatten(-1, self.shape), legal_actions(rows))
        return distribution.likelihood(taken_actions(rows))


def restore_actor(saved: SavedActor, encoder: object = None) -> Actor:
    """The actor that a checkpoint holds.

    The caller supplies any `encoder`: importing the one that a checkpoint names would let it run code.
    """
    if saved.network["encoder"] and not encoder:
        raise ConfigError(
            f"This policy has a network of your own, {saved.network['encoder']}, and a checkpoint never runs "
            "code. Name it again, in marl.load_policy(path, encoder=...), as model_config.encoder, or "
            "with `marl export --encoder`."
        )
    architecture = saved.network | {"encoder": encoder if saved.network["encoder"] else None}
    kind = QActor if issubclass(SETTINGS[saved.algorithm], QSettings) else StochasticActor
    actor = kind(saved.group, architecture)
    try:
        actor.load_state_dict({k.removeprefix("actor."): torch.tensor(v) for k, v in saved.weights.items()})
    except RuntimeError as error:
        message = f"The saved weights of {saved.group.name!r} do not fit. {str(error)[:1500]}"
        raise ConfigError(message) from None
    return actor


def legal_actions(rows: Batch[Tensor]) -> Tensor:
    """The mask of legal options, `[..., N, K, A]`. An absent agent may take action 0 alone."""
    mask = rows["action_mask"]
    first = torch.arange(mask.shape[-1], device=mask.device) == 0
    return torch.where(rows["present"][..., None, None], mask, first)


def taken_actions(rows: Batch[Tensor]) -> Tensor:
    """The actions `[B, T, N, K]`, with 0 wherever none was taken."""
    return rows["action"].where((rows["present"] & rows["acted"]).unsqueeze(-1), 0)
