"""What acts: a group's network, and its way of turning outputs into actions."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.nn.encoders import Rows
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
from marl.schema.values import scheduled

FORBIDDEN = -1e30  # an illegal action's score; finite, so that 0 times it is 0


class Actor(nn.Module):
    """Random numbers come from the runner's NumPy generator, so a seed repeats on any device."""

    def __init__(
        self,
        group: Group,
        architecture: Architecture,
        more_outputs: int = 0,
        joint: JointChoices | None = None,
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

    def update_normalizers(self, stream: Rows, rewards_too: bool) -> None:
        """Updates the normalisers from newly sampled rows."""
        self.network.update_normalizers(stream)
        if rewards_too:
            self.reward_scale.update(stream["reward"], stream["acted"])

    def forward(self, rows: Rows) -> Tensor:
        """Scores `[B, T, N, K, A]`."""
        return self.scores(self.network(rows), rows)

    def scores(self, outputs: Tensor, rows: Rows) -> Tensor:
        return outputs.unflatten(-1, self.shape).where(legal_actions(rows), FORBIDDEN)

    def act(
        self, seen: dict[str, np.ndarray], memory: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        present, device = seen["present"], self.reward_scale.size.device
        arrays = {"obs": seen["obs"], "pixels": seen["pixels"], "present": present, "memory": memory}
        with torch.inference_mode():
            outputs, remembered = self.network.step(
                {k: torch.from_numpy(a).to(device) for k, a in arrays.items()}
            )
        # A dueling head's last output is the same for every action, so it cannot change the choice.
        scores = outputs.cpu().numpy()[..., : math.prod(self.shape)].reshape(*present.shape, *self.shape)
        mask = self.joint.mask_array(seen["action_mask"]) if self.joint else seen["action_mask"]
        actions, log_probs = self._choose(scores, mask, explore)
        if self.joint:
            actions = self.joint.split_array(actions)
        return actions * present[..., None], log_probs, remembered.cpu().numpy()

    def _choose(
        self, scores: np.ndarray, mask: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions `[E, N, K]`, and their log-probabilities `[E, N]`."""
        raise NotImplementedError


class QActor(Actor):
    """Epsilon-greedy on action values, or on a softmax of them."""

    def __init__(
        self, group: Group, architecture: Architecture, epsilon: Any = 0.0, temperature: Any = 0.0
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

    def scores(self, outputs: Tensor, rows: Rows) -> Tensor:
        rows = self.as_one_choice(rows)
        return super().scores(self.values(outputs, rows), rows)

    def as_one_choice(self, rows: Rows) -> Rows:
        """The rows with masks and any actions over combinations, where an agent makes several choices."""
        if self.joint is None:
            return rows
        taken = {"action": self.joint.join(rows["action"])} if "action" in rows else {}
        return rows | taken | {"action_mask": self.joint.mask(rows["action_mask"])}

    def values(self, outputs: Tensor, rows: Rows) -> Tensor:
        """`[..., N, A]`, of illegal actions too, for rows `as_one_choice`.

        With a dueling head (Wang et al. 2016), Q = V + A - mean(A), the mean being over legal actions.
        """
        if self._dueling:
            advantage, value, legal = outputs[..., :-1], outputs[..., -1:], legal_actions(rows).squeeze(-2)
            mean = advantage.where(legal, 0).sum(-1, keepdim=True) / legal.sum(-1, keepdim=True).clamp(min=1)
            outputs = value + advantage - mean
        return outputs

    def _choose(
        self, scores: np.ndarray, mask: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if explore is not None and (temperature := scheduled(self._temperature, explore.env_steps)):
            scores = scores + temperature * explore.rng.gumbel(size=scores.shape)
        actions = np.where(mask, scores, -np.inf).argmax(-1)
        if explore is not None:
            wander = explore.rng.random(actions.shape) < scheduled(self._epsilon, explore.env_steps)
            actions = np.where(wander, random_choices(mask, explore.rng), actions)
        return actions, np.zeros(scores.shape[:2])


class StochasticActor(Actor):
    def likelihood(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The log-probability of each agent's action, and its entropy: `[B, T, N]`."""
        return self.likelihood_under(self.network(rows), rows)

    def likelihood_under(self, outputs: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class CategoricalActor(StochasticActor):
    def likelihood_under(self, outputs: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        log_probs = self.scores(outputs, rows).log_softmax(-1)
        chosen = log_probs.gather(-1, taken_actions(rows).unsqueeze(-1))
        return chosen.sum((-1, -2)), -(log_probs.exp() * log_probs).sum((-1, -2))

    def _choose(
        self, scores: np.ndarray, mask: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray]:
        scores = np.where(mask, scores, FORBIDDEN)
        if explore is None:
            return scores.argmax(-1), np.zeros(scores.shape[:2])
        actions = (scores + explore.rng.gumbel(size=scores.shape)).argmax(-1)
        options = scores.reshape(actions.size, -1).T.copy()  # NumPy is slow along a short last axis
        options -= options.max(0)
        chosen = options[actions.ravel(), np.arange(actions.size)] - np.log(np.exp(options).sum(0))
        return actions, chosen.reshape(actions.shape).sum(-1)


class GaussianActor(StochasticActor):
    """Samples are stored as drawn; the env gets them clipped to its box."""

    real: Tensor

    def __init__(self, group: Group, architecture: Architecture) -> None:
        super().__init__(group, architecture)
        self.log_std = nn.Parameter(
            torch.full((identities(len(group.agents), architecture), group.action_width), -0.5)
        )
        self._real = group.continuous
        self.register_buffer("real", torch.tensor(self._real), persistent=False)

    def scores(self, outputs: Tensor, rows: Rows) -> Tensor:
        return outputs

    def likelihood_under(self, outputs: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        normal = torch.distributions.Normal(outputs, self.log_std.exp(), validate_args=False)
        log_probs = normal.log_prob(taken_actions(rows))
        return (log_probs * self.real).sum(-1), (normal.entropy() * self.real).sum(-1)

    def _choose(
        self, scores: np.ndarray, mask: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray]:
        means = scores[..., 0]
        if explore is None:
            return means, np.zeros(means.shape[:2])
        log_std, noise = self.log_std.detach().cpu().numpy(), explore.rng.standard_normal(means.shape)
        log_probs = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std
        return means + noise * np.exp(log_std), (log_probs * self._real).sum(-1)


class HybridActor(GaussianActor, CategoricalActor):
    """For choices beside continuous values. The first score of a continuous entry is its mean.

    As a choice that entry has one option, so it adds nothing to the choices' log-probability or entropy.
    """

    def scores(self, outputs: Tensor, rows: Rows) -> Tensor:
        return Actor.scores(self, outputs, rows)

    def likelihood_under(self, outputs: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        choices = rows | {"action": rows["action"].where(~self.real, 0).long()}
        discrete = CategoricalActor.likelihood_under(self, outputs, choices)
        continuous = GaussianActor.likelihood_under(self, outputs.unflatten(-1, self.shape)[..., 0], rows)
        return discrete[0] + continuous[0], discrete[1] + continuous[1]

    def _choose(
        self, scores: np.ndarray, mask: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray]:
        choices, discrete = CategoricalActor._choose(self, scores, mask, explore)
        values, continuous = GaussianActor._choose(self, scores, mask, explore)
        return np.where(self._real, values, choices), discrete + continuous


def stochastic_actor(group: Group, architecture: Architecture) -> StochasticActor:
    """The kind that suits the group's actions."""
    if group.is_discrete:
        return CategoricalActor(group, architecture)
    return (HybridActor if group.choices else GaussianActor)(group, architecture)


def restore_actor(saved: SavedActor, encoder: Any = None) -> Actor:
    """The caller supplies any `encoder`: importing the one that a checkpoint names would let it run code."""
    if saved.network["encoder"] and not encoder:
        raise ConfigError(
            f"This policy has a network of your own, {saved.network['encoder']}, and a checkpoint never runs "
            "code. Name it again, in marl.load_policy(path, encoder=...), as model_config.encoder, or "
            "with `marl export --encoder`."
        )
    architecture = saved.network | {"encoder": saved.network["encoder"] and encoder}
    by_value = issubclass(SETTINGS[saved.algorithm], QSettings)
    actor = (QActor if by_value else stochastic_actor)(saved.group, architecture)
    try:
        actor.load_state_dict({k.removeprefix("actor."): torch.tensor(v) for k, v in saved.weights.items()})
    except RuntimeError as error:
        raise ConfigError(
            f"The saved weights of {saved.group.name!r} do not fit. {str(error)[:1500]}"
        ) from None
    return actor


def legal_actions(rows: Rows) -> Tensor:
    """`[..., N, K, A]`. An absent agent may take action 0 alone."""
    mask = rows["action_mask"]
    first = torch.arange(mask.shape[-1], device=mask.device) == 0
    return torch.where(rows["present"][..., None, None], mask, first)


def taken_actions(rows: Rows) -> Tensor:
    """`[B, T, N, K]`, and 0 wherever no action was taken."""
    return rows["action"].where((rows["present"] & rows["acted"]).unsqueeze(-1), 0)
