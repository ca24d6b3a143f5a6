"""The update of PPO (Schulman et al. 2017), and so of MAPPO (Yu et al. 2022), which differs in the critic."""

from operator import itemgetter

import torch
from torch import Tensor

from marl.algorithms.losses import (
    borrowed_values,
    clipped_policy_loss,
    expected_cost,
    lambda_returns,
    masked_mean,
    td_loss,
)
from marl.algorithms.nn.actors import StochasticActor
from marl.algorithms.nn.encoders import StateEncoder
from marl.algorithms.nn.networks import agent_network
from marl.algorithms.nn.normalizers import Normalizer
from marl.algorithms.objectives.base import Loss, Objective
from marl.algorithms.objectives.teacher import Teacher
from marl.config.algorithm_settings import TEACHER_SHARE, PPOSettings
from marl.envs.specs.groups import Group
from marl.errors import ConfigError
from marl.sampling.batch import Batch, map_columns
from marl.schema.values import scheduled

MAX_IMPORTANCE_WEIGHT = 2.0


class PPOObjective(Objective):
    """A critic that sees what its actor sees, and PPO's loss."""

    settings: PPOSettings
    follows_teachers = True

    def __init__(self, actor: StochasticActor, group: Group, settings: PPOSettings) -> None:
        super().__init__(group, settings)
        architecture = settings.architecture()
        architecture["recurrent"] = False  # the critic reads the actor's memory instead
        width = architecture["fcnet_hiddens"][0]
        self.state = StateEncoder(group, width, architecture) if self.uses_state else None
        state_size = self.state.size if self.state else 0
        self.critic = agent_network(group, 1, architecture, actor.memory_size, state_size)
        self.return_normalizer = Normalizer(active=settings.normalize_values, limit=float("inf"))
        self.gamma = settings.gamma
        self._entropy_coeff = settings.entropy_bonus(group.is_discrete)
        self._teacher = Teacher(group)
        if settings.teacher_share and not self._teacher:
            raise ConfigError(
                "teacher_share needs an env whose auxiliary_targets have one with `loss: cost`."
            )
        usual = TEACHER_SHARE if self._teacher else 0.0
        self._teacher_share = usual if settings.teacher_share is None else settings.teacher_share

    @torch.no_grad()
    def prepare(self, actor: StochasticActor, stream: Batch[Tensor], stale: bool = False) -> Batch[Tensor]:
        """Updates the normalisers, and returns a stream `[R, ...]` with advantages and the critic's targets.

        If older weights sampled it (`stale`), the clip is centred on the present ones, and advantages are
        weighted by importance (PPO's decoupled objective). Traces are cut as in V-trace (Espeholt et al.
        2018).
        """
        settings, acted = self.settings, stream["acted"]
        actor.update_normalizers(stream, settings.normalize_rewards)
        if self.auxiliary:
            self.auxiliary.update_normalizers(stream)
        if self._teacher:
            stream = stream | {"cost": self._teacher.costs(stream)}
        if self._teacher_share == 1:  # rewards never count, so there is no critic to train
            return stream
        for network in (self.critic, self.state):
            if network is not None:
                network.update_normalizers(stream)
        # In chunks, so that a batch of images needs no more memory than an update does.
        size = 4 * settings.minibatch_size
        chunks = [map_columns(itemgetter(slice(at, at + size)), stream) for at in range(0, len(acted), size)]

        value = self.return_normalizer.undo(torch.cat([self._value(chunk) for chunk in chunks]))  # [R, N]
        value = borrowed_values(value, stream["present"]).where(self._borrows(stream["present"]), value)
        # GAE (Schulman et al. 2016) is the lambda return less the value. The stream is one window, [1, R, N].
        reward, next_value = actor.reward_scale(stream["reward"]), value.roll(-1, 0)
        steps = (reward[None], stream["terminated"][None], acted[None], next_value[None])
        # The critic of an absent agent does not know what it did, so its credit is passed on whole.
        lambda_ = torch.where(stream["present"].roll(-1, 0), settings.lambda_, 1.0)
        acting, weight = acted & stream["present"], value.new_ones(())
        if stale:
            windows = (map_columns(lambda column: column[:, None], chunk) for chunk in chunks)  # [R, 1, ...]
            log_prob = torch.cat([actor.likelihood(actor.network(rows), rows)[0][:, 0] for rows in windows])
            log_ratio = (log_prob - stream["log_prob"]).where(acting, 0)
            lambda_ = lambda_ * log_ratio.sum(1, keepdim=True).clamp(max=0).exp().roll(-1, 0)
            weight = log_ratio.exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
            stream = stream | {"log_prob": log_prob}
        returns = lambda_returns(*steps, self.gamma, lambda_[None])[0]  # [R, N]
        advantage = returns - value

        advantage = advantage - masked_mean(advantage, acting)
        spread = masked_mean(advantage.square(), acting).sqrt()
        advantage = advantage / (spread.maximum(self._least_spread(reward, acted)) + 1e-8) * weight
        self.return_normalizer.update(returns, acted)
        self.value_mean = masked_mean(value, acting) * actor.reward_scale.size
        return stream | {"advantage": advantage, "target": self.return_normalizer(returns)}

    def loss(self, actor: StochasticActor, rows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """L_policy - c_entropy * entropy + c_vf * L_value, on windows `[B, T, ...]` of a prepared stream.

        L_policy is L_clip, with `teacher_share` of it replaced by the expected cost.
        """
        settings, acting = self.settings, rows["acted"] & rows["present"]
        outputs, features = actor.network.with_features(rows)
        log_prob, entropies = actor.likelihood(outputs, rows)  # [B, T, N]
        share, parts = scheduled(self._teacher_share, env_steps), {}

        if self._teacher_share == 1:
            loss, entropy = outputs.new_zeros(()), masked_mean(entropies, acting)
        else:
            policy_loss, entropy = self.policy_terms(log_prob - rows["log_prob"], entropies, rows)
            # An absent agent keeps a value, so that its last actions answer for what is earned later.
            fitted = rows["acted"] & ~self._borrows(rows["present"])
            value_loss = td_loss(self._value(rows), rows["target"], fitted)
            loss = (1 - share) * policy_loss + settings.vf_loss_coeff * value_loss
            parts = {"policy_loss": policy_loss, "vf_loss": value_loss, "value_mean": self.value_mean}
        if self._teacher:
            parts["teacher_loss"] = expected_cost(actor.scores(outputs, rows), rows["cost"], acting)
            loss = loss + share * parts["teacher_loss"]

        loss = loss - scheduled(self._entropy_coeff, env_steps) * entropy
        statistics = {name: part.detach() for name, part in (parts | {"entropy": entropy}).items()}
        return self.with_extras((loss, statistics), outputs, features, rows, env_steps)

    def policy_terms(
        self, log_ratio: Tensor, entropies: Tensor, rows: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The policy's loss and its mean entropy, from each agent's own figures `[B, T, N]`."""
        acting = rows["acted"] & rows["present"]
        loss = clipped_policy_loss(log_ratio, rows["advantage"], acting, self.settings.clip_param)
        return loss, masked_mean(entropies, acting)

    def _least_spread(self, reward: Tensor, acted: Tensor) -> Tensor:
        """A floor under the advantages' spread, or with no reward the critic's noise would be full size.

        It is less where rewards differ little beside their size, so that a constant bonus hides nothing.
        """
        paid = reward.where(acted, masked_mean(reward, acted))
        span = paid.amax() - paid.amin()
        return self.settings.advantage_floor * span.clamp(max=1).where(span > 0, 1)

    def _borrows(self, present: Tensor) -> Tensor:
        """The absent agents that take their teammates' value, since their own critic cannot see the team."""
        if self.state is not None or self.settings.individual_rewards:
            return present.new_zeros(())
        return ~present & present.any(-1, keepdim=True)

    def _value(self, rows: Batch[Tensor]) -> Tensor:
        rows = rows | {"extra": rows["memory"]}
        if self.state is not None:
            rows["common"] = self.state(rows)
        return self.critic(rows).squeeze(-1)


class MAPPOObjective(PPOObjective):
    """PPO's, with a critic that sees the state too."""

    uses_state = True
