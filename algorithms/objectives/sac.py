"""The update of soft actor-critic (Haarnoja et al. 2018), with one critic of the whole team."""

from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.losses import masked_mean, n_step_returns, td_loss
from marl.algorithms.nn.actors import Actor, legal_actions
from marl.algorithms.nn.critics import TwinCritic
from marl.algorithms.nn.soft_actor import Draw, SoftActor
from marl.algorithms.nn.weights import Follower
from marl.algorithms.objectives.base import Loss
from marl.algorithms.objectives.replayed import ReplayObjective, frozen_copy, with_waiting
from marl.config.algorithm_settings import SACSettings
from marl.envs.specs.groups import Group
from marl.sampling.batch import Batch, map_columns
from marl.training.optimizer import ParameterGroup

FIRST_ALPHA = 0.1  # beside rewards of size 1
ALPHA_LR_SCALE = 3  # the temperatures' learning rate, as a multiple of `lr`
VALUED_CHOICES = 3  # of a step: each costs the critic a row for every option


class SACObjective(ReplayObjective):
    """A twin critic, its target, and the temperatures of choices and of continuous values."""

    choosing: Tensor
    settings: SACSettings

    def __init__(self, actor: SoftActor, group: Group, settings: SACSettings) -> None:
        super().__init__(actor, group, settings)
        self.critic = TwinCritic(group, settings.architecture())
        self.target_critic = frozen_copy(self.critic)
        self._targets = Follower([self.critic], [self.target_critic])
        self.log_alpha = nn.Parameter(torch.zeros(2))
        choosing = torch.tensor(group.real_actions.sum(-1) > 1).flatten().nonzero()[:, 0]
        self.register_buffer("choosing", choosing, persistent=False)  # among the N x K entries
        self._has_values = not group.is_discrete

    def loss(self, actor: Actor, windows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """L_critic + L_actor + L_alpha, on the first step of each window `[B, 1 + n, ...]`.

        Targets leave entropy out, so it pays no agent to draw an episode out, and values are the env's own.
        """
        assert isinstance(actor, SoftActor)
        settings, rows = self.settings, with_waiting(windows)
        now, later = (map_columns(itemgetter((slice(None), part)), rows) for part in (0, slice(1, None)))
        fitted, acting = now["acted"], now["acted"] & now["present"]  # [B, 1], [B, N]

        with torch.no_grad():
            next_action = actor.draw(actor.network(later), later).action
            next_q = self.target_critic(self.target_critic.encode(later), next_action).amin(0) + actor.level
            steps = (
                actor.reward_scale(rows["reward"][:, :-1]),
                rows["terminated"][:, :-1],
                rows["acted"][:, :-1],
            )
            target = n_step_returns(*steps, next_q.unsqueeze(-1), self.gamma, settings.n_step)[:, 0]
        code = self.critic.encode(now)
        q = self.critic(code, actor.encode(now)).T + actor.level  # [B, 2]
        critic_loss = 2 * td_loss(q, target.expand_as(q), fitted)

        outputs, features = actor.network.with_features(now)
        draw = actor.draw(outputs, now)
        log_alpha = self.log_alpha
        alpha = FIRST_ALPHA * log_alpha.detach().exp()
        actor_loss, excess = q.new_zeros(()), q.new_zeros(2)  # of each kind's entropy over its target
        if len(self.choosing):
            actor_loss = self._choice_loss(code, draw, now, alpha[0])
            wanted = settings.choice_entropy * legal_actions(now).sum(-1).log()
            excess[0] = masked_mean((draw.entropy - wanted).detach(), acting.unsqueeze(-1))
        if self._has_values:
            value = self.critic(code, draw.action, frozen=True).amin(0).unsqueeze(-1)
            cost = alpha[1] * draw.log_density.sum((-1, -2)).unsqueeze(-1)
            actor_loss = actor_loss + masked_mean(cost - value, fitted)
            counted = acting.unsqueeze(-1) & actor.continuous
            excess[1] = masked_mean(-draw.log_density.detach() - settings.value_entropy, counted)
        # Where actions are all as good, entropy stays high, and alpha would sink for ever.
        alpha_loss = (
            log_alpha * excess.where((log_alpha > -8) & (log_alpha < 8) | (log_alpha * excess > 0), 0)
        ).sum()

        statistics = {
            "q_mean": masked_mean(q, fitted) * actor.reward_scale.size,
            "td_error": masked_mean(target - q, fitted),
            "critic_loss": critic_loss,
            "entropy": masked_mean((draw.entropy - draw.log_density).sum(-1), acting),
            "alpha": alpha[int(self._has_values)],
        }
        own = (
            critic_loss + actor_loss + alpha_loss,
            {name: each.detach() for name, each in statistics.items()},
        )
        return self.with_extras(own, outputs, features, now, env_steps)

    def parameter_groups(self, actor: Actor) -> list[ParameterGroup]:
        return [ParameterGroup([self.log_alpha], lr_scale=ALPHA_LR_SCALE)]

    def complete(self, rows: Batch[np.ndarray], rng: np.random.Generator) -> Batch[np.ndarray]:
        """Adds the loss's noise, from the learner's own generator, so that a seed repeats on any device."""
        return rows | {"noise": rng.uniform(1e-6, 1 - 1e-6, rows["action"].shape).astype(np.float32)}

    def update_normalizers(self, actor: Actor, stream: Batch[Tensor]) -> None:
        super().update_normalizers(actor, stream)
        self.critic.update_normalizers(stream)

    def _choice_loss(self, code: Tensor, draw: Draw, rows: Batch[Tensor], alpha: Tensor) -> Tensor:
        """sum_a pi(a) (alpha log pi(a) - Q(s, a, the others' draws)), over a few of each step's choices."""
        count, steps = len(self.choosing), torch.arange(len(code), device=code.device)
        valued = torch.arange(min(count, VALUED_CHOICES), device=code.device)
        entries = self.choosing[(steps[:, None] * len(valued) + valued) % count]  # [B, M]
        q = self.critic.of_each_option(code, draw.action, entries)  # [B, M, A]
        log_probs = draw.log_probs.flatten(1, 2)[steps[:, None], entries]
        losses = (log_probs.exp() * (alpha * log_probs - (q - q[..., :1]))).sum(-1)
        acting = (rows["acted"] & rows["present"]).gather(1, entries // draw.action.shape[-2])
        return count * masked_mean(losses.where(acting, 0), rows["acted"])
