"""What trains an actor: the networks that only a learner has, and the loss."""

import copy

import torch
from torch import Tensor, nn

from marl.algorithms.actors import QActor, StochasticActor, taken_actions
from marl.algorithms.losses import clipped_policy_loss, lambda_returns, masked_mean, td_loss
from marl.algorithms.mixers import Mixer
from marl.algorithms.networks import AgentLayers, Normalizer, global_state
from marl.algorithms.settings import PPOSettings, QSettings
from marl.envs.groups import Group
from marl.rllib.values import scheduled

Rows = dict[str, Tensor]


class QObjective(nn.Module):
    def __init__(self, actor: QActor, mixer: Mixer, settings: QSettings) -> None:
        super().__init__()
        self._settings = settings
        self.mixer = mixer
        self.target_actor = copy.deepcopy(actor).requires_grad_(False)
        self.target_mixer = copy.deepcopy(mixer).requires_grad_(False)

    def observe(self, actor: QActor, stream: Rows) -> None:
        actor.network.normalizer.update(stream["obs"], stream["present"] & stream["acted"].unsqueeze(-1))
        self.mixer.observe(stream)

    def loss(self, actor: QActor, rows: Rows, env_steps: int = 0) -> tuple[Tensor, Rows]:
        """On windows of T + 1 rows; the last only supplies the next observation."""
        settings = self._settings
        now = {name: column[:, :-1] for name, column in rows.items()}
        later = {name: column[:, 1:] for name, column in rows.items()}
        acted, reward, terminated = (now[name].unsqueeze(-1) for name in ("acted", "reward", "terminated"))

        scores = actor(rows).squeeze(-2)  # [B, T + 1, N, A]
        chosen = scores[:, :-1].gather(-1, taken_actions(now)).squeeze(-1)
        value = self.mixer(chosen.where(acted, 0), now)
        with torch.no_grad():
            target_scores = self.target_actor(rows).squeeze(-2)[:, 1:]
            best = (scores[:, 1:] if settings.double_q else target_scores).argmax(-1, keepdim=True)
            next_value = self.target_mixer(target_scores.gather(-1, best).squeeze(-1), later)
            target = lambda_returns(reward, terminated, acted, next_value, settings.gamma, settings.td_lambda)
        return td_loss(value, target, acted), {"q_mean": masked_mean(value.detach(), acted)}

    @torch.no_grad()
    def update_targets(self, actor: QActor, tau: float) -> None:
        for online, target in ((actor, self.target_actor), (self.mixer, self.target_mixer)):
            for new, old in zip(online.state_dict().values(), target.state_dict().values(), strict=True):
                old.lerp_(new, tau)


class PPOObjective(nn.Module):
    """Each agent's critic sees what its actor sees; a `central` one (MAPPO, Yu et al. 2022) the state too."""

    def __init__(self, actor: StochasticActor, group: Group, central: bool, settings: PPOSettings) -> None:
        super().__init__()
        self._settings, self._state_size = settings, group.state_size
        shared = (group.state_size or len(group.agents) * group.obs_size) * central
        self.state_normalizer = Normalizer(shared) if central else None
        self.return_normalizer = Normalizer(limit=float("inf"))
        hiddens, inputs = settings.network.fcnet_hiddens, group.obs_size + actor.memory_size + shared
        self.critic = nn.Sequential(
            AgentLayers(len(group.agents), inputs, hiddens, settings.network.fcnet_activation),
            nn.Linear(hiddens[-1], 1),
        )

    @torch.no_grad()
    def prepare(self, actor: StochasticActor, stream: Rows) -> Rows:
        """Adds advantages and the critic's targets to a stream `[R, ...]`, and updates the normalisers."""
        acted, reward, terminated = (stream[name].unsqueeze(-1) for name in ("acted", "reward", "terminated"))
        acting = acted & stream["present"]
        actor.network.normalizer.update(stream["obs"], acting)
        if self.state_normalizer is not None:
            self.state_normalizer.update(global_state(stream, self._state_size), stream["acted"])
        value = self.return_normalizer.undo(self._value(actor, stream))  # [R, N]
        gamma, lambda_ = self._settings.gamma, self._settings.lambda_
        returns = lambda_returns(
            reward[None], terminated[None], acted[None], value.roll(-1, 0)[None], gamma, lambda_
        )[0]
        self.return_normalizer.update(returns, acted.expand_as(returns))
        advantage = returns - value
        advantage = advantage - masked_mean(advantage, acting)
        advantage = advantage / (masked_mean(advantage.square(), acting).sqrt() + 1e-8)
        return stream | {"advantage": advantage, "target": self.return_normalizer(returns)}

    def loss(self, actor: StochasticActor, rows: Rows, env_steps: int = 0) -> tuple[Tensor, Rows]:
        acted = rows["acted"].unsqueeze(-1)
        acting = acted & rows["present"]
        log_prob, entropy = actor.likelihood(rows)
        log_ratio = log_prob - rows["log_prob"]
        policy_loss = clipped_policy_loss(log_ratio, rows["advantage"], acting, self._settings.clip_param)
        entropy = masked_mean(entropy, acting)
        # An absent agent's critic trains on, so that its last actions answer for what the team earns later.
        value_loss = td_loss(self._value(actor, rows), rows["target"], acted)
        bonus = scheduled(self._settings.entropy_coeff, env_steps) * entropy
        loss = policy_loss - bonus + self._settings.vf_loss_coeff * value_loss
        parts = {"policy_loss": policy_loss, "vf_loss": value_loss, "entropy": entropy}
        return loss, {name: part.detach() for name, part in parts.items()}

    def _value(self, actor: StochasticActor, rows: Rows) -> Tensor:
        parts = [actor.network.inputs(rows["obs"], rows["present"]), rows["memory"]]
        if self.state_normalizer is not None:
            state = self.state_normalizer(global_state(rows, self._state_size)).unsqueeze(-2)
            parts.append(state.expand(*rows["present"].shape, -1))
        return self.critic(torch.cat(parts, -1)).squeeze(-1)
