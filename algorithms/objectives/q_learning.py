"""The update of QMIX (Rashid et al. 2018), and so of VDN and DQN, which differ only in the mixer."""

import torch
from torch import Tensor

from marl.algorithms.losses import (
    conservative_loss,
    lambda_returns,
    masked_mean,
    n_step_returns,
    td_loss,
    teammates_mean,
)
from marl.algorithms.nn.actors import Actor, QActor, legal_actions, taken_actions
from marl.algorithms.nn.critics import WaitingValue
from marl.algorithms.nn.distributions import FORBIDDEN, masked_argmax
from marl.algorithms.nn.mixers import Mixer, build_mixer
from marl.algorithms.nn.weights import PolyakAverage
from marl.algorithms.objectives.base import Loss
from marl.algorithms.objectives.replayed import ReplayObjective, frozen_copy, with_waiting_agents
from marl.config.algorithm_settings import QSettings
from marl.envs.specs.groups import Group
from marl.sampling.batch import Batch


class QObjective(ReplayObjective):
    """The TD loss of Q-learning, with the mixer and the target networks that it needs."""

    actor_class = QActor
    settings: QSettings

    def __init__(self, actor: QActor, group: Group, settings: QSettings, mixer: Mixer | None = None) -> None:
        mixer = mixer or build_mixer(settings.chosen_mixer, group, settings.architecture(), actor.shape[1])
        super().__init__(actor, group, settings)
        self.mixer, self.uses_state = mixer, mixer.uses_state
        self.waiting = WaitingValue(settings.network.fcnet_hiddens[-1], actor.shape[1])
        self.target_actor, self.target_mixer = frozen_copy(actor), frozen_copy(mixer)
        self.target_waiting = frozen_copy(self.waiting)
        targets = [self.target_actor, self.target_mixer, self.target_waiting]
        self._targets = PolyakAverage([actor, mixer, self.waiting], targets)
        # Shrinkage already ties an absent agent's value down. Borrowing as well makes death look better.
        self._borrows_values = type(mixer) is Mixer and not (
            settings.pays_agents or settings.truncation_shrinkage
        )

    def loss(self, actor: QActor, windows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """The mean of (Q_tot(s, a) - y)^2 / 2 (Rashid et al. 2018, eq. 6), where over one step

            y = r + gamma * Q_tot_target(s', argmax_a' Q(s', a'))

        `windows` are `[B, T + n_step, ...]`, of which the first T steps are fitted. Q_tot is `[B, T, 1]`, or
        without a mixer each agent's own value, `[B, T, N]`.
        """
        settings, rows = self.settings, with_waiting_agents(actor.as_one_choice(windows))
        steps = rows["acted"].shape[1] - settings.n_step
        fitted, taken = rows["acted"][:, :steps], taken_actions(rows)

        outputs, features = actor.network.with_features(rows)
        agent_q = actor.values(outputs, rows)  # [B, T + n, N, A]
        total_q = mixed_values(self.mixer, self.waiting, agent_q, features, rows, taken).squeeze(0)
        total_q = total_q[:, :steps] + actor.value_offset

        with torch.no_grad():
            greedy_q, action_gap, clipped = self._target_values(rows, agent_q, taken)  # [B, T + n, ...]
            # Advantage learning (Baird 1999) lowers the targets of worse actions, so errors swap fewer.
            advantage_penalty = settings.advantage_learning * clipped
            borrowed = self._borrowed_values(rows, greedy_q)
            state_q = greedy_q + borrowed + actor.value_offset
            if settings.truncation_shrinkage:
                state_q = shrunk_at_truncations(state_q, rows["acted"], settings.truncation_shrinkage)
            reward, true_gap = actor.reward_scale(rows["reward"]), action_gap - advantage_penalty
            returns = self._returns(rows, reward, state_q[:, 1:], true_gap)
            left_out = (borrowed + advantage_penalty)[:, :steps]  # of the return, by the networks
            target = returns[:, :steps] - left_out
            metrics = {
                "q_mean": masked_mean(total_q + left_out, fitted) * actor.reward_scale.size,
                "td_error": masked_mean(target - total_q, fitted),
            }

        loss = self.td_loss(total_q, target, fitted)
        if "recorded" in rows:  # no env step corrects the values of actions that a recording lacks
            scores = agent_q.where(legal_actions(rows).squeeze(-2), FORBIDDEN)
            penalty = conservative_loss(scores, taken, rows["recorded"] & rows["acted"] & rows["present"])
            loss = loss + settings.conservative_coeff * penalty
            metrics["conservative_loss"] = penalty.detach()
        return self.with_extras((loss, metrics), outputs, features, windows, env_steps)

    def td_loss(self, value: Tensor, target: Tensor, fitted: Tensor) -> Tensor:
        """The loss of values against targets, both `[B, T, 1 or N]`, over the steps that are `fitted`."""
        return td_loss(value, target, fitted)

    def _target_values(
        self, rows: Batch[Tensor], online_q: Tensor, taken: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The target networks' greedy Q_tot, its gap to that of the actions `taken`, and the gap clipped.

        Each is `[B, T, 1 or N]`. With double Q-learning (van Hasselt et al. 2016), `online_q` chooses the
        greedy actions.
        """
        outputs, features = self.target_actor.network.with_features(rows)
        target_q = self.target_actor.values(outputs, rows)  # [B, T, N, A]
        ranked_q = online_q if self.settings.double_q else target_q
        greedy = masked_argmax(ranked_q.unsqueeze(-2), legal_actions(rows))  # [B, T, N, 1]
        greedy_q, taken_q = mixed_values(
            self.target_mixer, self.target_waiting, target_q, features, rows, greedy, taken
        )
        gap = (greedy_q - taken_q).clamp(min=0)
        agent_gaps = (target_q.gather(-1, greedy) - target_q.gather(-1, taken)).squeeze(-1)
        if self.is_offline:  # no env step tests the greedy joint action, so a mixer would inflate its gap
            gap = gap.minimum(agent_gaps.clamp(min=0).sum_to_size(gap.shape))
        clipped = clipped_gap(gap, agent_gaps, clip) if (clip := self.settings.advantage_clip) else gap
        return greedy_q, gap.where(rows["acted"], 0), clipped.where(rows["acted"], 0)

    def _returns(self, rows: Batch[Tensor], reward: Tensor, next_q: Tensor, true_gap: Tensor) -> Tensor:
        """r + gamma * `next_q` for each row but the last, extended to `n_step` or TD(lambda) returns."""
        settings, gamma, lambda_ = self.settings, self.gamma, self.settings.trace_decay
        reward, terminated, acted = reward[:, :-1], rows["terminated"][:, :-1], rows["acted"][:, :-1]
        if not lambda_:
            return n_step_returns(reward, terminated, acted, next_q, gamma, settings.n_step)
        if settings.correct_traces and not self.is_offline:  # it would add gaps that no env step tests
            reward = reward + trace_correction(true_gap, terminated, gamma, lambda_)
        return lambda_returns(reward, terminated, acted, next_q, gamma, lambda_)

    def _borrowed_values(self, rows: Batch[Tensor], greedy_q: Tensor) -> Tensor:
        """Where independent learners share a reward, the teammates' mean value for each agent that waits.

        Such an agent's network then fits only its difference from that. All other entries are 0.
        """
        if self._borrows_values and "seen" in rows:
            return teammates_mean(greedy_q, rows["present"]).where(rows["seen"], 0)
        return torch.zeros_like(greedy_q)

    def begin_round(self, actor: Actor, env_steps: int) -> dict[str, float]:
        assert isinstance(actor, QActor)
        actor.advantage_learning.fill_(self.settings.advantage_learning)
        actor.advantage_clip.fill_(self.settings.advantage_clip or 0)
        return {"epsilon": actor.epsilon(env_steps)}

    def update_normalizers(self, actor: Actor, stream: Batch[Tensor]) -> None:
        super().update_normalizers(actor, stream)
        self.mixer.update_normalizers(stream)


def mixed_values(
    mixer: Mixer,
    waiting: WaitingValue,
    agent_q: Tensor,
    features: Tensor,
    rows: Batch[Tensor],
    *actions: Tensor,
) -> Tensor:
    """Q_tot of M joint `actions`, each `[B, T, N, 1]`, as `[M, B, T, 1 or N]`. `agent_q` is `[B, T, N, A]`.

    They are mixed in one call, so that QMIX's hypernetworks run once.
    """
    chosen_q = waiting(agent_q.gather(-1, torch.cat(actions, -1)), features, rows)  # [B, T, N, M]
    return mixer(chosen_q.movedim(-1, 0), mixer.with_choices(rows, agent_q, *actions))


def clipped_gap(gap: Tensor, agent_gaps: Tensor, clip: float) -> Tensor:
    """gap * sum_i min(gap_i, clip) / sum_i gap_i, after the clip of Munchausen RL (Vieillard et al. 2020).

    Only small gaps need stretching, and a large one that was stretched would dominate the loss. Each agent's
    is clipped apart, so that a sum of the agents' values can still fit the targets. `agent_gaps` is
    `[B, T, N]`, and `gap` is that or the team's `[B, T, 1]`.
    """
    whole, kept = (agent_gaps.clamp(0, most).sum_to_size(gap.shape) for most in (None, clip))
    return gap * (kept / whole).where(whole > 0, 1)


def trace_correction(action_gap: Tensor, terminated: Tensor, gamma: float, lambda_: float) -> Tensor:
    """What to add to r_t so that a lambda return is that of Q*(lambda) (Harutyunyan et al. 2016).

        gamma * lambda * (max_a Q(s_{t+1}, a) - Q(s_{t+1}, a_{t+1}))

    It pays back what the next action lost by exploring. `action_gap` is `[B, T + 1, N]`, and the result
    `[B, T, N]`. It is 0 after a termination, and on the last step, whose return does not use the next action.
    """
    next_gap = torch.nn.functional.pad(action_gap[:, 1:-1], (0, 0, 0, 1))
    return gamma * lambda_ * next_gap.where(~terminated, 0)


def shrunk_at_truncations(values: Tensor, acted: Tensor, shrinkage: float) -> Tensor:
    """V + shrinkage * (mean(V) - V) in rows that did not act, with the mean of those that did.

    An episode's last observation is bootstrapped from but never fitted, so its value is extrapolated. If
    states drift during an episode, the error feeds on itself (Sutton and Barto 2018, section 11.2).
    `values` and `acted` are `[B, T, 1 or N]`, and each agent has its own mean.
    """
    mean = values.where(acted, 0).sum((0, 1)) / acted.sum((0, 1)).clamp(min=1)
    return values.where(acted, values.lerp(mean, shrinkage))
