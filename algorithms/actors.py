"""What acts: a group's network, and its way of turning outputs into actions."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.networks import AgentNetwork
from marl.envs.groups import Group
from marl.errors import ConfigError
from marl.rllib.sampler import Exploration
from marl.rllib.values import scheduled

FORBIDDEN = -1e30  # an illegal action's score; finite, so that 0 times it is 0


class Actor(nn.Module):
    """Random numbers come from the runner's NumPy generator, so a seed repeats on any device."""

    real: Tensor

    def __init__(self, group: Group, architecture: dict[str, Any]) -> None:
        super().__init__()
        self.shape = (group.action_width, max(group.choices, 1))
        self.network = AgentNetwork(
            len(group.agents),
            group.obs_size,
            math.prod(self.shape),
            architecture["fcnet_hiddens"],
            architecture["fcnet_activation"],
            architecture["recurrent"],
        )
        self.memory_size = self.network.memory_size
        # [N, K, A]: the actions that are not padding. A padded choice keeps one, of probability 1.
        self._real = np.zeros((len(group.agents), *self.shape), bool)
        self._real[..., 0] = bool(group.choices)
        for slot, agent in enumerate(group.agents):
            for entry, count in enumerate(agent.actions.choices or [1] * agent.actions.width):
                self._real[slot, entry, :count] = True
        self.register_buffer("real", torch.from_numpy(self._real.copy()), persistent=False)

    def forward(self, rows: dict[str, Tensor]) -> Tensor:
        """Scores `[B, T, N, K, A]`. An absent agent may take action 0 alone."""
        first = torch.arange(self.shape[1], device=self.real.device) == 0
        legal = torch.where(
            rows["present"][..., None, None], rows["action_mask"].unsqueeze(-2) & self.real, first
        )
        return self.network(rows).unflatten(-1, self.shape).masked_fill(~legal, FORBIDDEN)

    def act(
        self,
        obs: np.ndarray,
        present: np.ndarray,
        mask: np.ndarray,
        memory: np.ndarray,
        explore: Exploration | None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with torch.inference_mode():
            tensors = (torch.from_numpy(array).to(self.real.device) for array in (obs, present, memory))
            outputs, remembered = self.network.step(*tensors)
        scores = outputs.cpu().numpy().reshape(*present.shape, *self.shape)
        actions, log_probs = self._choose(scores, mask, explore)
        return actions * present[..., None], log_probs, remembered.cpu().numpy()

    def _choose(
        self, scores: np.ndarray, mask: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray]:
        scores = np.where(mask[:, :, None] & self._real, scores, FORBIDDEN)
        if explore is None:
            return scores.argmax(-1), np.zeros(scores.shape[:2])
        if explore.uniform:
            return _any_legal(scores, explore), np.zeros(scores.shape[:2])
        return self._explore(scores, explore)

    def _explore(self, scores: np.ndarray, explore: Exploration) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


class QActor(Actor):
    """Epsilon-greedy on action values."""

    def __init__(self, group: Group, architecture: dict[str, Any], epsilon: Any = 0.0) -> None:
        for agent in group.agents:
            if agent.actions.continuous or agent.actions.width > 1:
                kind = "continuous actions" if agent.actions.continuous else "several choices a step"
                raise ConfigError(
                    f"QMIX, VDN and DQN need Discrete actions, but {agent.name} has {kind}. Use ppo or mappo."
                )
        super().__init__(group, architecture)
        self._epsilon = epsilon

    def _explore(self, scores: np.ndarray, explore: Exploration) -> tuple[np.ndarray, np.ndarray]:
        wander = explore.random.random(scores.shape[:3]) < scheduled(self._epsilon, explore.env_steps)
        return np.where(wander, _any_legal(scores, explore), scores.argmax(-1)), np.zeros(scores.shape[:2])


class StochasticActor(Actor):
    def __init__(self, group: Group, architecture: dict[str, Any]) -> None:
        super().__init__(group, architecture)
        with torch.no_grad():  # starts close to uniform
            self.network.head.weight *= 0.01
            self.network.head.bias.zero_()

    def likelihood(self, rows: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The log-probability of each agent's action, and its entropy: `[B, T, N]`."""
        raise NotImplementedError


class CategoricalActor(StochasticActor):
    def likelihood(self, rows: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        log_probs = self(rows).log_softmax(-1)
        chosen = log_probs.gather(-1, taken_actions(rows).unsqueeze(-1))
        return chosen.sum((-1, -2)), -(log_probs.exp() * log_probs).sum((-1, -2))

    def _explore(self, scores: np.ndarray, explore: Exploration) -> tuple[np.ndarray, np.ndarray]:
        scores = scores - scores.max(-1, keepdims=True)
        actions = (scores + explore.random.gumbel(size=scores.shape)).argmax(-1)
        chosen = np.take_along_axis(scores, actions[..., None], -1)[..., 0]
        return actions, (chosen - np.log(np.exp(scores).sum(-1))).sum(-1)


class GaussianActor(StochasticActor):
    """Samples are stored as drawn; the env gets them clipped to its box."""

    def __init__(self, group: Group, architecture: dict[str, Any]) -> None:
        super().__init__(group, architecture)
        self.log_std = nn.Parameter(torch.full((len(group.agents), group.action_width), -0.5))

    def forward(self, rows: dict[str, Tensor]) -> Tensor:
        return self.network(rows)

    def likelihood(self, rows: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        normal = torch.distributions.Normal(self(rows), self.log_std.exp(), validate_args=False)
        real = self.real[..., 0]
        return (normal.log_prob(taken_actions(rows)) * real).sum(-1), (normal.entropy() * real).sum(-1)

    def _choose(
        self, scores: np.ndarray, mask: np.ndarray, explore: Exploration | None
    ) -> tuple[np.ndarray, np.ndarray]:
        means = scores[..., 0]
        if explore is None or explore.uniform:
            return explore.random.uniform(-1, 1, means.shape) if explore else means, np.zeros(means.shape[:2])
        log_std, noise = self.log_std.detach().cpu().numpy(), explore.random.standard_normal(means.shape)
        log_probs = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std
        return means + noise * np.exp(log_std), (log_probs * self._real[..., 0]).sum(-1)


def stochastic_actor(group: Group, architecture: dict[str, Any]) -> StochasticActor:
    return (CategoricalActor if group.choices else GaussianActor)(group, architecture)


def taken_actions(rows: dict[str, Tensor]) -> Tensor:
    """`[B, T, N, K]`, and 0 wherever no action was taken."""
    return rows["action"].masked_fill(~(rows["present"] & rows["acted"].unsqueeze(-1)).unsqueeze(-1), 0)


def _any_legal(scores: np.ndarray, explore: Exploration) -> np.ndarray:
    return np.where(scores > FORBIDDEN / 2, explore.random.random(scores.shape), -1).argmax(-1)
