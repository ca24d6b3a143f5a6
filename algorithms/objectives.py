"""What trains an actor: the networks that only a learner has, and the loss."""

import copy

import torch
from torch import Tensor, nn

from marl.algorithms.actors import QActor, StochasticActor, taken_actions
from marl.algorithms.encoders import Rows, StateEncoder
from marl.algorithms.losses import clipped_policy_loss, lambda_returns, masked_mean, n_step_returns, td_loss
from marl.algorithms.mixers import Mixer
from marl.algorithms.networks import agent_network
from marl.algorithms.normalizers import Normalizer
from marl.algorithms.settings import PPOSettings, QSettings
from marl.envs.groups import Group
from marl.rllib.values import scheduled


class QObjective(nn.Module):
    def __init__(self, actor: QActor, mixer: Mixer, settings: QSettings) -> None:
        super().__init__()
        self._settings = settings
        self.mixer = mixer
        self.target_actor = copy.deepcopy(actor).requires_grad_(False)
        self.target_mixer = copy.deepcopy(mixer).requires_grad_(False)

    def observe(self, actor: QActor, stream: Rows) -> None:
        actor.observe(stream, self._settings.normalize_rewards)
        self.mixer.observe(stream)

    def loss(self, actor: QActor, rows: Rows, env_steps: int = 0) -> tuple[Tensor, Rows]:
        """On windows of T + n rows, for n-step targets; the first T are fitted."""
        settings, length = self._settings, rows["acted"].shape[1] - self._settings.n_step
        now = {name: column[:, :length] for name, column in rows.items()}
        later = {name: column[:, 1:] for name, column in rows.items()}

        scores = actor(rows).squeeze(-2)  # [B, T + n, N, A]
        chosen = scores[:, :length].gather(-1, taken_actions(now)).squeeze(-1)
        value = self.mixer(chosen.where(now["acted"], 0), now)
        with torch.no_grad():
            target_scores = self.target_actor(rows).squeeze(-2)[:, 1:]
            best = (scores[:, 1:] if settings.double_q else target_scores).argmax(-1, keepdim=True)
            next_value = self.target_mixer(target_scores.gather(-1, best).squeeze(-1), later)
            reward, terminated, acted = (rows[name][:, :-1] for name in ("reward", "terminated", "acted"))
            steps = (actor.reward_scale(reward), terminated, acted, next_value, settings.gamma)
            if settings.td_lambda:
                target = lambda_returns(*steps, settings.td_lambda)
            else:
                target = n_step_returns(*steps, settings.n_step)[:, :length]
            q_mean = masked_mean(value, now["acted"]) * actor.reward_scale.size
        return td_loss(value, target, now["acted"]), {"q_mean": q_mean}

    @torch.no_grad()
    def update_targets(self, actor: QActor, tau: float) -> None:
        for online, target in ((actor, self.target_actor), (self.mixer, self.target_mixer)):
            for new, old in zip(online.state_dict().values(), target.state_dict().values(), strict=True):
                old.lerp_(new, tau) if old.is_floating_point() else old.copy_(new)


class PPOObjective(nn.Module):
    """Each agent's critic sees what its actor sees; a `central` one (MAPPO, Yu et al. 2022) the state too."""

    def __init__(self, actor: StochasticActor, group: Group, central: bool, settings: PPOSettings) -> None:
        super().__init__()
        self._settings = settings
        architecture = settings.architecture()
        architecture["recurrent"] = False  # the critic reads the actor's memory instead
        self.state = StateEncoder(group, architecture["fcnet_hiddens"][0], architecture) if central else None
        extra = actor.memory_size + (self.state.size if self.state else 0)
        self.critic = agent_network(group, 1, architecture, extra)
        self.return_normalizer = Normalizer(active=settings.normalize_values, limit=float("inf"))

    @torch.no_grad()
    def prepare(self, actor: StochasticActor, stream: Rows) -> Rows:
        """Adds advantages and the critic's targets to a stream `[R, ...]`, and updates the normalisers."""
        settings, acted = self._settings, stream["acted"]
        actor.observe(stream, settings.normalize_rewards)
        self.critic.observe(stream)
        if self.state is not None:
            self.state.observe(stream)
        # In pieces, so that a batch of images needs no more memory than an update does.
        starts, size = range(0, len(acted), 4 * settings.minibatch_size), 4 * settings.minibatch_size
        pieces = ({name: rows[start : start + size] for name, rows in stream.items()} for start in starts)
        value = self.return_normalizer.undo(torch.cat(list(map(self._value, pieces))))  # [R, N]
        steps = (actor.reward_scale(stream["reward"]), stream["terminated"], acted, value.roll(-1, 0))
        reward, terminated, acted, next_value = (column[None] for column in steps)
        returns = lambda_returns(reward, terminated, acted, next_value, settings.gamma, settings.lambda_)[0]
        self.return_normalizer.update(returns, stream["acted"])
        advantage, acting = returns - value, stream["acted"] & stream["present"]
        advantage = advantage - masked_mean(advantage, acting)
        advantage = advantage / (masked_mean(advantage.square(), acting).sqrt() + 1e-8)
        return stream | {"advantage": advantage, "target": self.return_normalizer(returns)}

    def loss(self, actor: StochasticActor, rows: Rows, env_steps: int = 0) -> tuple[Tensor, Rows]:
        acting = rows["acted"] & rows["present"]
        log_prob, entropy = actor.likelihood(rows)
        log_ratio = log_prob - rows["log_prob"]
        policy_loss = clipped_policy_loss(log_ratio, rows["advantage"], acting, self._settings.clip_param)
        entropy = masked_mean(entropy, acting)
        # An absent agent's critic trains on, so that its last actions answer for what is earned later.
        value_loss = td_loss(self._value(rows), rows["target"], rows["acted"])
        bonus = scheduled(self._settings.entropy_coeff, env_steps) * entropy
        loss = policy_loss - bonus + self._settings.vf_loss_coeff * value_loss
        parts = {"policy_loss": policy_loss, "vf_loss": value_loss, "entropy": entropy}
        return loss, {name: part.detach() for name, part in parts.items()}

    def _value(self, rows: Rows) -> Tensor:
        extra = rows["memory"]
        if self.state is not None:
            extra = torch.cat([extra, self.state(rows).unsqueeze(-2).expand(*rows["present"].shape, -1)], -1)
        return self.critic(rows | {"extra": extra}).squeeze(-1)
