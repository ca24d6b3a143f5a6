"""The update of QMIX (Rashid et al. 2018), and so of VDN and DQN, which differ only in the mixer."""

import torch
from torch import Tensor

from marl.algorithms.losses import borrowed_values, lambda_returns, masked_mean, n_step_returns, td_loss
from marl.algorithms.nn.actors import Actor, QActor, legal_actions, taken_actions
from marl.algorithms.nn.critics import WaitingValue
from marl.algorithms.nn.distributions import FORBIDDEN
from marl.algorithms.nn.mixers import Mixer, build_mixer
from marl.algorithms.nn.weights import Follower
from marl.algorithms.objectives.base import Loss
from marl.algorithms.objectives.replayed import ReplayObjective, frozen_copy, with_waiting
from marl.config.algorithm_settings import QSettings
from marl.envs.specs.groups import Group
from marl.sampling.batch import Batch


class QObjective(ReplayObjective):
    """A mixer, the target networks, and the TD loss."""

    settings: QSettings

    def __init__(self, actor: QActor, group: Group, settings: QSettings, mixer: Mixer | None = None) -> None:
        mixer = mixer or build_mixer(settings.chosen_mixer, group, settings.architecture(), actor.shape[1])
        super().__init__(actor, group, settings)
        self.mixer, self.uses_state = mixer, mixer.uses_state
        self.waiting = WaitingValue(settings.network.fcnet_hiddens[-1], actor.shape[1])
        self.target_actor, self.target_mixer = frozen_copy(actor), frozen_copy(mixer)
        self.target_waiting = frozen_copy(self.waiting)
        targets = [self.target_actor, self.target_mixer, self.target_waiting]
        self._targets = Follower([actor, mixer, self.waiting], targets)

    def loss(self, actor: Actor, windows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """The mean of (Q_tot - y)^2 / 2. A one-step y is r + gamma * target Q_tot(s', argmax Q(s', .))."""
        assert isinstance(actor, QActor)
        settings, rows = self.settings, with_waiting(actor.as_one_choice(windows))
        length = rows["acted"].shape[1] - settings.n_step
        fitted = rows["acted"][:, :length]

        outputs, features = actor.network.with_features(rows)
        agent_q = actor.values(outputs, rows)  # [B, T + n, N, A]
        taken = taken_actions(rows)
        chosen_q = self.waiting(agent_q.gather(-1, taken), features, rows).squeeze(-1)  # [B, T + n, N]
        mixed = self.mixer.with_choices(rows, agent_q, taken)
        all_q = self.mixer(chosen_q.where(rows["acted"], 0), mixed) + actor.level
        total_q = all_q[:, :length]  # [B, T, 1 or N]

        with torch.no_grad():
            target_outputs, target_features = self.target_actor.network.with_features(rows)
            target_q = self.target_actor.values(target_outputs, rows)  # [B, T + n, N, A]
            # Double Q-learning (van Hasselt et al. 2016): the online network chooses the next action.
            ranked_q = agent_q if settings.double_q else target_q
            best = ranked_q.where(legal_actions(rows)[..., 0, :], FORBIDDEN).max(-1, keepdim=True).indices
            options = target_q.gather(-1, torch.cat([best, taken], -1))  # [B, T + n, N, 2]
            mixed = self.target_mixer.with_choices(rows, target_q, best, taken)
            options = self.target_waiting(options, target_features, rows)
            best_total, taken_total = self.target_mixer(options.movedim(-1, 0), mixed)  # [B, T + n, 1 or N]
            gap = (best_total - taken_total).where(rows["acted"], 0).clamp(min=0)
            borrowed = torch.zeros_like(best_total)
            if "seen" in rows and best_total.shape != rows["reward"].shape:  # unmixed, on a shared reward
                borrowed = borrowed_values(best_total, rows["present"]).where(rows["seen"], 0)
            returns = self._returns(actor, rows, best_total + borrowed + actor.level, gap)
            # Advantage learning (Baird 1999) widens the gaps between actions, so that errors swap fewer.
            widening = settings.advantage_learning * gap[:, :length]
            td_target = returns[:, :length] - borrowed[:, :length] - widening

        loss = self.td_loss(total_q, td_target, fitted)
        true_q = total_q.detach() + widening + borrowed[:, :length]
        statistics = {
            "q_mean": masked_mean(true_q, fitted) * actor.reward_scale.size,
            "td_error": masked_mean(td_target - total_q.detach(), fitted),
        }
        return self.with_extras((loss, statistics), outputs, features, windows, env_steps)

    def td_loss(self, value: Tensor, target: Tensor, fitted: Tensor) -> Tensor:
        """The loss of values against targets, both `[B, T, 1 or N]`, over the steps that are `fitted`."""
        return td_loss(value, target, fitted)

    def begin_round(self, actor: Actor, env_steps: int) -> dict[str, float]:
        assert isinstance(actor, QActor)
        actor.advantage_learning.fill_(self.settings.advantage_learning)
        return {"epsilon": actor.epsilon(env_steps)}

    def update_normalizers(self, actor: Actor, stream: Batch[Tensor]) -> None:
        super().update_normalizers(actor, stream)
        self.mixer.update_normalizers(stream)

    def _returns(self, actor: QActor, rows: Batch[Tensor], value: Tensor, gap: Tensor) -> Tensor:
        """Multi-step returns, from each row's greedy `value` and its `gap` to that of the action taken."""
        settings, next_value = self.settings, value[:, 1:]
        reward = actor.reward_scale(rows["reward"][:, :-1])
        terminated, acted = rows["terminated"][:, :-1], rows["acted"][:, :-1]
        if not settings.trace_decay:
            return n_step_returns(reward, terminated, acted, next_value, self.gamma, settings.n_step)
        if settings.correct_traces:
            # Q*(lambda) (Harutyunyan et al. 2016) pays back what the next action gave up.
            regret = (1 - settings.advantage_learning) * gap[:, 1:].where(~terminated, 0)
            regret[:, -1] = 0
            reward = reward + self.gamma * settings.trace_decay * regret
        return lambda_returns(reward, terminated, acted, next_value, self.gamma, settings.trace_decay)
