"""What trains an actor: the networks that only a learner has, and the loss."""

import copy

import torch
from torch import Tensor, nn

from marl.algorithms.auxiliary import AuxiliaryLosses
from marl.algorithms.losses import clipped_policy_loss, lambda_returns, masked_mean, n_step_returns, td_loss
from marl.algorithms.nn.actors import FORBIDDEN, QActor, StochasticActor, legal_actions, taken_actions
from marl.algorithms.nn.encoders import Rows, StateEncoder
from marl.algorithms.nn.mixers import Mixer
from marl.algorithms.nn.networks import agent_network
from marl.algorithms.nn.normalizers import Normalizer
from marl.config.algorithm_settings import PPOSettings, QSettings
from marl.config.settings import Settings
from marl.envs.specs.groups import Group
from marl.schema.values import scheduled

HEAVIEST = 2.0  # importance weight


class Objective(nn.Module):
    """Adds the env's auxiliary losses, if it has any, to an algorithm's own."""

    def __init__(self, group: Group, settings: Settings) -> None:
        super().__init__()
        self._auxiliary_coeff = settings.auxiliary_loss_coeff
        self.auxiliary = AuxiliaryLosses(group, settings.network.fcnet_hiddens[-1]) if group.targets else None

    def _observe_targets(self, stream: Rows) -> None:
        if self.auxiliary is not None:
            self.auxiliary.update_normalizers(stream)

    def _total(
        self, loss: Tensor, statistics: Rows, features: Tensor, rows: Rows, env_steps: int
    ) -> tuple[Tensor, Rows]:
        if self.auxiliary is None or not (coeff := scheduled(self._auxiliary_coeff, env_steps)):
            return loss, statistics
        extra, parts = self.auxiliary(features, rows)
        return loss + coeff * extra, statistics | parts


class QObjective(Objective):
    def __init__(self, actor: QActor, group: Group, mixer: Mixer, settings: QSettings) -> None:
        super().__init__(group, settings)
        self._settings = settings
        self.mixer = mixer
        self.target_actor = copy.deepcopy(actor).requires_grad_(False)
        self.target_mixer = copy.deepcopy(mixer).requires_grad_(False)
        self._leaders: list[Tensor] = []
        self._followers: list[Tensor] = []

    def update_normalizers(self, actor: QActor, stream: Rows) -> None:
        actor.update_normalizers(stream, self._settings.normalize_rewards)
        self.mixer.update_normalizers(stream)
        self._observe_targets(stream)

    def loss(self, actor: QActor, rows: Rows, env_steps: int = 0) -> tuple[Tensor, Rows]:
        """On windows of T + n rows, for n-step targets; the first T are fitted."""
        settings, length = self._settings, rows["acted"].shape[1] - self._settings.n_step
        outputs, features = actor.network.with_features(rows)
        given, rows = rows, actor.as_one_choice(rows)
        values, acted = actor.values(outputs, rows), rows["acted"]  # [B, T + n, N, A]
        chosen = values.gather(-1, taken_actions(rows)).squeeze(-1)
        value, fitted = self.mixer(chosen.where(acted, 0), rows)[:, :length], acted[:, :length]
        with torch.no_grad():
            target_values = self.target_actor.values(self.target_actor.network(rows), rows)
            judge = (values if settings.double_q else target_values).where(
                legal_actions(rows)[..., 0, :], FORBIDDEN
            )
            best = judge.max(-1, keepdim=True).indices
            next_value = self.target_mixer(target_values.gather(-1, best).squeeze(-1), rows)[:, 1:]
            reward, terminated, acted = (rows[name][:, :-1] for name in ("reward", "terminated", "acted"))
            steps = (actor.reward_scale(reward), terminated, acted, next_value, settings.gamma)
            if settings.td_lambda:
                target = lambda_returns(*steps, settings.td_lambda)
            else:
                target = n_step_returns(*steps, settings.n_step)[:, :length]
            q_mean = masked_mean(value, fitted) * actor.reward_scale.size
        return self._total(td_loss(value, target, fitted), {"q_mean": q_mean}, features, given, env_steps)

    @torch.no_grad()
    def update_targets(self, actor: QActor, tau: float) -> None:
        if not self._followers:  # not in the constructor: moving to a device replaces the buffers
            for online, target in ((actor, self.target_actor), (self.mixer, self.target_mixer)):
                self._leaders += online.state_dict(keep_vars=True).values()
                self._followers += target.state_dict(keep_vars=True).values()
        for new, old in zip(self._leaders, self._followers, strict=True):
            old.lerp_(new, tau) if old.is_floating_point() else old.copy_(new)


class PPOObjective(Objective):
    """Each agent's critic sees what its actor sees; a `central` one (MAPPO, Yu et al. 2022) the state too."""

    def __init__(self, actor: StochasticActor, group: Group, central: bool, settings: PPOSettings) -> None:
        super().__init__(group, settings)
        self._settings = settings
        architecture = settings.architecture()
        architecture["recurrent"] = False  # the critic reads the actor's memory instead
        self.state = StateEncoder(group, architecture["fcnet_hiddens"][0], architecture) if central else None
        self.critic = agent_network(
            group, 1, architecture, actor.memory_size, self.state.size if self.state else 0
        )
        self.return_normalizer = Normalizer(active=settings.normalize_values, limit=float("inf"))

    @torch.no_grad()
    def prepare(self, actor: StochasticActor, stream: Rows, stale: bool = False) -> Rows:
        """Adds advantages and the critic's targets to a stream `[R, ...]`, and updates the normalisers.

        If older weights sampled it, the clip is centred on the present ones, and advantages are weighted by
        importance (PPO's decoupled objective).
        """
        settings, acted = self._settings, stream["acted"]
        actor.update_normalizers(stream, settings.normalize_rewards)
        self.critic.update_normalizers(stream)
        self._observe_targets(stream)
        if self.state is not None:
            self.state.update_normalizers(stream)
        # In pieces, so that a batch of images needs no more memory than an update does.
        starts, size = range(0, len(acted), 4 * settings.minibatch_size), 4 * settings.minibatch_size
        pieces = [{name: rows[start : start + size] for name, rows in stream.items()} for start in starts]
        value = self.return_normalizer.undo(torch.cat(list(map(self._value, pieces))))  # [R, N]
        steps = (actor.reward_scale(stream["reward"]), stream["terminated"], acted, value.roll(-1, 0))
        reward, terminated, acted, next_value = (column[None] for column in steps)
        returns = lambda_returns(reward, terminated, acted, next_value, settings.gamma, settings.lambda_)[0]
        self.return_normalizer.update(returns, stream["acted"])
        advantage, acting = returns - value, stream["acted"] & stream["present"]
        advantage = advantage - masked_mean(advantage, acting)
        advantage = advantage / (masked_mean(advantage.square(), acting).sqrt() + 1e-8)
        if stale:
            windows = ({name: rows[:, None] for name, rows in piece.items()} for piece in pieces)
            log_prob = torch.cat([actor.likelihood(rows)[0][:, 0] for rows in windows])
            advantage = advantage * (log_prob - stream["log_prob"]).exp().clamp(max=HEAVIEST)
            stream = stream | {"log_prob": log_prob}
        return stream | {"advantage": advantage, "target": self.return_normalizer(returns)}

    def loss(self, actor: StochasticActor, rows: Rows, env_steps: int = 0) -> tuple[Tensor, Rows]:
        acting = rows["acted"] & rows["present"]
        outputs, features = actor.network.with_features(rows)
        log_prob, entropy = actor.likelihood_under(outputs, rows)
        log_ratio = log_prob - rows["log_prob"]
        policy_loss = clipped_policy_loss(log_ratio, rows["advantage"], acting, self._settings.clip_param)
        entropy = masked_mean(entropy, acting)
        # An absent agent's critic trains on, so that its last actions answer for what is earned later.
        value_loss = td_loss(self._value(rows), rows["target"], rows["acted"])
        bonus = scheduled(self._settings.entropy_coeff, env_steps) * entropy
        loss = policy_loss - bonus + self._settings.vf_loss_coeff * value_loss
        parts = {"policy_loss": policy_loss, "vf_loss": value_loss, "entropy": entropy}
        return self._total(
            loss, {name: part.detach() for name, part in parts.items()}, features, rows, env_steps
        )

    def _value(self, rows: Rows) -> Tensor:
        common = {} if self.state is None else {"common": self.state(rows)}
        return self.critic(rows | {"extra": rows["memory"]} | common).squeeze(-1)
