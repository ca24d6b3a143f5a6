"""The update of QMIX (Rashid et al. 2018), and so of VDN and DQN, which differ only in the mixer."""

import copy

import torch
from torch import Tensor

from marl.algorithms.losses import lambda_returns, masked_mean, n_step_returns, td_loss
from marl.algorithms.nn.actors import QActor, legal_actions, taken_actions
from marl.algorithms.nn.distributions import FORBIDDEN
from marl.algorithms.nn.mixers import Mixer
from marl.algorithms.objectives.base import Loss, Objective
from marl.config.algorithm_settings import QSettings
from marl.envs.specs.groups import Group
from marl.sampling.batch import Batch


class QObjective(Objective):
    """A mixer, the target networks, and the TD loss."""

    def __init__(self, actor: QActor, group: Group, mixer: Mixer, settings: QSettings) -> None:
        super().__init__(group, settings)
        self._settings = settings
        self.mixer = mixer
        self.target_actor = copy.deepcopy(actor).requires_grad_(False)
        self.target_mixer = copy.deepcopy(mixer).requires_grad_(False)
        self._online_and_target: list[tuple[Tensor, Tensor]] = []

    def loss(self, actor: QActor, windows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """The mean of (Q_tot - y)^2 / 2, where y = r + gamma * target Q_tot(s', argmax Q(s', .)) for n = 1.

        `windows` are `[B, T + n, ...]`, for n-step targets. The first T steps are fitted.
        """
        settings, rows = self._settings, actor.as_one_choice(windows)
        length = rows["acted"].shape[1] - settings.n_step
        fitted = rows["acted"][:, :length]

        outputs, features = actor.network.with_features(rows)
        agent_q = actor.values(outputs, rows)  # [B, T + n, N, A]
        chosen_q = agent_q.gather(-1, taken_actions(rows)).squeeze(-1)  # [B, T + n, N]
        total_q = self.mixer(chosen_q.where(rows["acted"], 0), rows)[:, :length]  # [B, T, 1 or N]

        with torch.no_grad():
            target_q = self.target_actor.values(self.target_actor.network(rows), rows)  # [B, T + n, N, A]
            # Double Q-learning (van Hasselt et al. 2016): the online network chooses the next action.
            ranked_q = agent_q if settings.double_q else target_q
            best = ranked_q.where(legal_actions(rows)[..., 0, :], FORBIDDEN).max(-1, keepdim=True).indices
            best_q = target_q.gather(-1, best).squeeze(-1)  # [B, T + n, N]
            next_total_q = self.target_mixer(best_q, rows)[:, 1:]  # [B, T + n - 1, 1 or N]
            reward = actor.reward_scale(rows["reward"][:, :-1])
            steps = (reward, rows["terminated"][:, :-1], rows["acted"][:, :-1], next_total_q)
            if settings.td_lambda:
                td_target = lambda_returns(*steps, settings.gamma, settings.td_lambda)
            else:
                td_target = n_step_returns(*steps, settings.gamma, settings.n_step)[:, :length]

        loss = td_loss(total_q, td_target, fitted)
        q_mean = masked_mean(total_q.detach(), fitted) * actor.reward_scale.size
        return self._with_auxiliary((loss, {"q_mean": q_mean}), features, windows, env_steps)

    def update_normalizers(self, actor: QActor, stream: Batch[Tensor]) -> None:
        """Updates the online networks' normalisers from newly sampled rows."""
        actor.update_normalizers(stream, self._settings.normalize_rewards)
        self.mixer.update_normalizers(stream)
        if self.auxiliary is not None:
            self.auxiliary.update_normalizers(stream)

    @torch.no_grad()
    def update_targets(self, actor: QActor, tau: float) -> None:
        """Moves the target networks, with their normalisers, `tau` of the way to the online ones."""
        if not self._online_and_target:  # not in the constructor: moving to a device replaces the buffers
            for pair in ((actor, self.target_actor), (self.mixer, self.target_mixer)):
                tensors = (network.state_dict(keep_vars=True).values() for network in pair)
                self._online_and_target += zip(*tensors, strict=True)
        for online, target in self._online_and_target:
            if target.is_floating_point():
                target.lerp_(online, tau)
            else:
                target.copy_(online)
