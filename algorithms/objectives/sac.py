"""The update of soft actor-critic (Haarnoja et al. 2018), with one critic of the whole team."""

from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.losses import masked_mean, n_step_returns, td_loss
from marl.algorithms.nn.actors import Actor, legal_actions
from marl.algorithms.nn.critics import TWINS, TwinCritic
from marl.algorithms.nn.soft_actor import Draw, SoftActor
from marl.algorithms.nn.weights import PolyakAverage
from marl.algorithms.objectives.base import Loss
from marl.algorithms.objectives.replayed import ReplayObjective, frozen_copy, with_waiting_agents
from marl.config.algorithm_settings import ALPHA_LR_SCALE, SACSettings
from marl.envs.specs.groups import Group
from marl.learning.optimizer import ParameterGroup
from marl.sampling.batch import Batch, map_columns

MAX_LOG_ALPHA = 8  # in either direction
VALUED_CHOICES = 3  # in each step, since each costs the critic a row for every option


class SACObjective(ReplayObjective):
    """SAC's losses, with a twin critic, and a temperature each for choices and for continuous values."""

    actor_class = SoftActor
    settings: SACSettings
    choosing: Tensor  # which of the N x K entries of a joint action are choices

    def __init__(self, actor: SoftActor, group: Group, settings: SACSettings) -> None:
        super().__init__(actor, group, settings)
        self.critic = TwinCritic(group, settings.architecture())
        self.target_critic = frozen_copy(self.critic)
        self._targets = PolyakAverage([self.critic], [self.target_critic])
        self.log_alpha = nn.Parameter(torch.zeros(2))  # relative to `initial_alpha`
        choosing = torch.tensor(group.real_actions.sum(-1) > 1).flatten().nonzero()[:, 0]
        self.register_buffer("choosing", choosing, persistent=False)
        self._has_values = not group.is_discrete
        self.values_are_returns = not settings.entropy_in_target

    def loss(self, actor: SoftActor, windows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """J_Q + J_pi + J_alpha (Haarnoja et al. 2018, "Soft actor-critic algorithms and applications").

            J_Q     = sum_i (Q_i(s, a) - y)^2 / 2,  y = r + gamma * min_i Q_target_i(s', a' ~ pi)
            J_pi    = alpha * log pi(a | s) - min_i Q_i(s, a ~ pi)
            J_alpha = log alpha * (entropy - target entropy)

        Each is a mean over the first steps of `windows` `[B, 1 + n_step, ...]`. With `entropy_in_target`, y
        also has the paper's term -gamma * alpha * log pi(a' | s'), which pays agents to draw an episode out.
        """
        rows = with_waiting_agents(windows)
        now = map_columns(itemgetter((slice(None), 0)), rows)
        fitted, acting = now["acted"], now["acted"] & now["present"]  # [B, 1] and [B, N]

        target = self._critic_target(actor, rows)  # [B, 1]
        encoded = self.critic.encode(now)
        q = self.critic(encoded, actor.encode(now)).T + actor.value_offset  # [B, 2]
        critic_loss = 2 * td_loss(q, target.expand_as(q), fitted)

        outputs, features = actor.network.with_features(now)
        draw = actor.draw(outputs, now)
        alpha = self._alpha()
        actor_loss = q.new_zeros(())
        if len(self.choosing):
            actor_loss = actor_loss + self._discrete_actor_loss(encoded, draw, now, alpha[0])
        if self._has_values:
            actor_loss = actor_loss + self._continuous_actor_loss(encoded, draw, now, alpha[1])

        alpha_loss = temperature_loss(self.log_alpha, self._excess_entropy(actor, draw, now))

        with torch.no_grad():
            metrics = {
                "q_mean": masked_mean(q, fitted) * actor.reward_scale.size,
                "td_error": masked_mean(target - q, fitted),
                "critic_loss": critic_loss.detach(),
                "entropy": masked_mean((draw.entropy - draw.log_density).sum(-1), acting),
                "alpha": alpha[int(self._has_values)],
            }
        loss = critic_loss + actor_loss + alpha_loss
        if "recorded" in now:
            excess, distance = self._recorded_terms(actor, encoded, q, draw, now)
            loss = loss + self.settings.conservative_coeff * excess + self.settings.cloning_coeff * distance
            metrics |= {"conservative_loss": excess.detach(), "cloning_loss": distance.detach()}
        return self.with_extras((loss, metrics), outputs, features, now, env_steps)

    def _recorded_terms(
        self, actor: SoftActor, encoded: Tensor, q: Tensor, draw: Draw, rows: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Two means over the rows from `input`, where no env step corrects a value that is too high.

            critic: max(0, Q(s, a ~ pi) - Q(s, recorded a))^2, after CQL (Kumar et al. 2020)
            actor:  -log pi(recorded choice) + (value ~ pi - recorded value)^2 (Fujimoto and Gu 2021)

        Without the floor, the values of the policy's actions, and so the targets, would fall without bound.
        Without the square, small gaps between actions that the recording does show would be erased.
        """
        counted, taken = rows["recorded"] & rows["acted"], actor.encode(rows)
        own_q = self.critic(encoded, draw.action.detach()).T + actor.value_offset  # [B, 2]
        surprise = -draw.log_probs.where(taken > 0, 0).sum(-1)  # [B, N, K]
        distance = (draw.action - taken)[..., 0].square().where(actor.continuous, surprise).sum(-1)
        return masked_mean((own_q - q).relu().square(), counted), masked_mean(
            distance, counted & rows["present"]
        )

    def _alpha(self) -> Tensor:
        """The temperatures `[2]`: of the choices, and of the continuous values."""
        return self.settings.initial_alpha * self.log_alpha.detach().exp()

    @torch.no_grad()
    def _critic_target(self, actor: SoftActor, rows: Batch[Tensor]) -> Tensor:
        """The `n_step` return `[B, 1]` of each window's first step, from the lower of the twin targets."""
        later = map_columns(itemgetter((slice(None), slice(1, None))), rows)
        draw = actor.draw(actor.network(later), later)
        next_q = (
            self.target_critic(self.target_critic.encode(later), draw.action).amin(0) + actor.value_offset
        )
        reward = actor.reward_scale(rows["reward"][:, :-1])
        terminated, acted = rows["terminated"][:, :-1], rows["acted"][:, :-1]
        if self.settings.entropy_in_target:
            # Each step is paid the next one's bonus, so a return has those of all its steps but the first.
            bonus = entropy_bonus(draw, later["present"], self._alpha())
            reward = reward + self.gamma * bonus.where(~terminated, 0)
        return n_step_returns(reward, terminated, acted, next_q[..., None], self.gamma, self.settings.n_step)[
            :, 0
        ]

    def _continuous_actor_loss(
        self, encoded: Tensor, draw: Draw, rows: Batch[Tensor], alpha: Tensor
    ) -> Tensor:
        """The mean of alpha * log pi(a) - min_i Q_i(s, a), for the reparameterised joint action a."""
        q = self.critic(encoded, draw.action, frozen=True).amin(0)  # [B]
        return masked_mean(alpha * draw.log_density.sum((-1, -2)) - q, rows["acted"][:, 0])

    def _discrete_actor_loss(self, encoded: Tensor, draw: Draw, rows: Batch[Tensor], alpha: Tensor) -> Tensor:
        """sum_a pi(a) * (alpha * log pi(a) - Q(s, a, the other entries' draws)) (Christodoulou 2019).

        It is summed over a step's choices. Each row values M of them, and the sum is scaled up to all.
        """
        count, steps = len(self.choosing), torch.arange(len(encoded), device=encoded.device)
        valued = torch.arange(min(count, VALUED_CHOICES), device=encoded.device)
        entries = self.choosing[(steps[:, None] * len(valued) + valued) % count]  # [B, M]
        twins = TWINS if self.settings.choice_critic == "min" else 1
        q = self.critic.of_each_option(encoded, draw.action, entries, twins)  # [B, M, A]
        advantage = q - q[..., :1]  # a baseline leaves the gradient as it is, and spares it rounding
        log_probs = draw.log_probs.flatten(1, 2)[steps[:, None], entries]
        losses = (log_probs.exp() * (alpha * log_probs - advantage)).sum(-1)
        acting = (rows["acted"] & rows["present"]).gather(1, entries // draw.action.shape[-2])
        return count * masked_mean(losses.where(acting, 0), rows["acted"])

    @torch.no_grad()
    def _excess_entropy(self, actor: SoftActor, draw: Draw, rows: Batch[Tensor]) -> Tensor:
        """The mean entropy less its target, `[2]`: of the choices, and of the continuous values."""
        acting, excess = (rows["acted"] & rows["present"]).unsqueeze(-1), torch.zeros_like(self.log_alpha)
        if len(self.choosing):
            wanted = self.settings.choice_entropy * legal_actions(rows).sum(-1).log()
            excess[0] = masked_mean(draw.entropy - wanted, acting)
        if self._has_values:
            excess[1] = masked_mean(
                -draw.log_density - self.settings.value_entropy, acting & actor.continuous
            )
        return excess

    def parameter_groups(self, actor: Actor) -> list[ParameterGroup]:
        lr = self.settings.alpha_lr
        return [ParameterGroup([self.log_alpha], lr, lr_scale=ALPHA_LR_SCALE if lr is None else 1)]

    def complete(self, rows: Batch[np.ndarray], rng: np.random.Generator) -> Batch[np.ndarray]:
        """Adds the loss's noise, from the learner's own generator, so that a seed repeats on any device."""
        return rows | {"noise": rng.uniform(1e-6, 1 - 1e-6, rows["action"].shape).astype(np.float32)}

    def update_normalizers(self, actor: Actor, stream: Batch[Tensor]) -> None:
        super().update_normalizers(actor, stream)
        self.critic.update_normalizers(stream)


def entropy_bonus(draw: Draw, present: Tensor, alpha: Tensor) -> Tensor:
    """-alpha * log pi of the joint action of the agents `present` `[B, T, N]`, as `[B, T, 1]`.

    For a choice, the exact entropy over its legal options replaces the drawn option's -log pi (Christodoulou
    2019). `alpha` holds the temperatures of choices and of continuous values.
    """
    own = (alpha[0] * draw.entropy - alpha[1] * draw.log_density).sum(-1)
    return own.where(present, 0).sum(-1, keepdim=True)


def temperature_loss(log_alpha: Tensor, excess_entropy: Tensor) -> Tensor:
    """sum(log alpha * excess entropy), which lowers a temperature while its entropy is above the target.

    Beyond MAX_LOG_ALPHA, only a gradient that leads back counts. Otherwise, where all actions are equally
    good, entropy would stay high and alpha would fall for ever.
    """
    losses = log_alpha * excess_entropy
    return losses.where((log_alpha.abs() < MAX_LOG_ALPHA) | (losses > 0), 0).sum()
