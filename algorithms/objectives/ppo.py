"""The update of PPO (Schulman et al. 2017), and so of MAPPO (Yu et al. 2022), which differs in the critic."""

import re
from collections.abc import Mapping
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.losses import (
    clipped_policy_loss,
    clipped_value_loss,
    expected_cost,
    explained_variance,
    lambda_returns,
    masked_mean,
    policy_change,
    td_loss,
    teammates_mean,
)
from marl.algorithms.nn.actors import StochasticActor
from marl.algorithms.nn.encoders import StateEncoder
from marl.algorithms.nn.networks import SeparateNetworks, SharedNetwork, agent_network
from marl.algorithms.nn.normalizers import Normalizer
from marl.algorithms.objectives.base import Loss, Objective
from marl.algorithms.objectives.teacher import Teacher
from marl.config.algorithm_settings import FEW_INPUTS, TEACHER_SHARE, PPOSettings
from marl.envs.specs.groups import Group
from marl.envs.specs.rows import rows_of
from marl.errors import ConfigError
from marl.learning.compiling.tracing import scheduled_at
from marl.learning.diagnostics import ACTIONS, CLIPPED, KL
from marl.sampling.acting import Policy
from marl.sampling.batch import Batch, map_columns

MAX_IMPORTANCE_WEIGHT = 2.0
HIDDEN_BIAS = re.compile(r"objective\.critic\.(members\.\d+\.)?(first|rest\.\d+)\.bias")


class PPOObjective(Objective):
    """PPO's advantages and loss, with a critic that sees only what its agent sees."""

    actor_class = StochasticActor
    settings: PPOSettings
    follows_teachers = True
    value_mean: Tensor  # of the latest stream, in the env's units of reward
    explained_variance: Tensor  # of the latest stream's returns, by the critic before it trains on them

    def __init__(self, actor: StochasticActor, group: Group, settings: PPOSettings) -> None:
        super().__init__(actor, group, settings)
        self._group, architecture = group, settings.architecture()
        width = architecture["fcnet_hiddens"][0]
        self.state = StateEncoder(group, width, architecture) if self.uses_state else None
        self.critic = self._new_critic(actor, settings.min_critic_width)
        self.return_normalizer = Normalizer(active=settings.normalize_values, limit=float("inf"))
        self.register_buffer("value_mean", torch.zeros(()), persistent=False)
        self.register_buffer("explained_variance", torch.zeros(()), persistent=False)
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
        """Adds each row's `advantage` and the critic's `target`, both `[R, N]`, to a stream `[R, ...]`.

            target = the lambda return,  advantage = target - V(s)  (GAE, Schulman et al. 2016)

        If older weights sampled the stream, it is `stale`, and `off_policy_correction` applies.
        """
        stream = super().prepare(actor, stream)
        if self._teacher:
            stream = stream | {"cost": self._teacher.costs(stream)}
        if self._teacher_share == 1:  # rewards never count, so there is no critic to train
            return stream
        for network in (self.critic, self.state):
            if network is not None:
                network.update_normalizers(stream)
        acted, present = stream["acted"], stream["present"]
        acting, reward = acted & present, actor.reward_scale(stream["reward"])

        output = torch.cat([self._value(rows) for rows in self._chunks(stream)])
        if self.settings.clip_value_loss:
            stream = stream | {"old_value": output}
        value = self.return_normalizer.undo(output)
        value = teammates_mean(value, present).where(self._borrows_value(present), value)  # [R, N]

        # An absent agent's critic cannot see what the agent did, so its credit is passed back undiminished.
        lambda_, weight = torch.where(present.roll(-1, 0), self.settings.lambda_, 1.0), value.new_ones(())
        if stale:
            log_prob = self._log_probs(actor, stream)
            trace, weight = off_policy_correction((log_prob - stream["log_prob"]).where(acting, 0))
            lambda_, stream = lambda_ * trace, stream | {"log_prob": log_prob}

        window = reward[None], stream["terminated"][None], acted[None], value.roll(-1, 0)[None]  # [1, R, N]
        returns = lambda_returns(*window, self.gamma, lambda_[None])[0]
        floor = self.settings.advantage_floor * reward_range(reward, acted)
        advantage = weight * standardized(returns - value, acting, floor)

        self.return_normalizer.update(returns, acted)
        self.value_mean.copy_(masked_mean(value, acting) * actor.reward_scale.size)
        self.explained_variance.copy_(explained_variance(value, returns, acting))
        return stream | {"advantage": advantage, "target": self.return_normalizer(returns)}

    def loss(self, actor: StochasticActor, rows: Batch[Tensor], env_steps: int = 0) -> Loss:
        """L_clip + vf_loss_coeff * L_value - entropy_coeff * entropy (Schulman et al. 2017, eq. 9, negated).

        `rows` are windows `[B, T, ...]` of a stream that `prepare` gave. Where the env has a teacher, its
        expected cost replaces `teacher_share` of L_clip.
        """
        acting, share = rows["acted"] & rows["present"], scheduled_at(self._teacher_share, env_steps)
        outputs, features = actor.network.with_features(rows)
        log_prob, entropies = actor.likelihood(outputs, rows)  # [B, T, N]
        log_ratio = log_prob - rows["log_prob"]

        if self._teacher_share == 1:  # the teacher's loss alone
            loss, entropy, terms = outputs.new_zeros(()), masked_mean(entropies, acting), {}
        else:
            policy_loss, entropy = self.policy_terms(log_ratio, entropies, rows)
            value_loss = self._value_loss(rows)
            loss = (1 - share) * policy_loss + self.settings.vf_loss_coeff * value_loss
            terms = {"policy_loss": policy_loss, "vf_loss": value_loss, "value_mean": self.value_mean}
            terms["explained_variance"] = self.explained_variance
        if self._teacher:
            terms["teacher_loss"] = expected_cost(actor.scores(outputs, rows), rows["cost"], acting)
            loss = loss + share * terms["teacher_loss"]
        loss = loss - scheduled_at(self._entropy_coeff, env_steps) * entropy

        metrics = {name: term.detach() for name, term in (terms | {"entropy": entropy}).items()}
        metrics[KL], metrics[CLIPPED] = policy_change(log_ratio, acting, self.settings.clip_param)
        metrics[ACTIONS] = acting.count_nonzero()
        return self.with_extras((loss, metrics), outputs, features, rows, env_steps)

    def policy_terms(
        self, log_ratio: Tensor, entropies: Tensor, rows: Batch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """L_clip and the mean entropy, from each agent's log probability ratio and entropy, `[B, T, N]`."""
        acting = rows["acted"] & rows["present"]
        loss = clipped_policy_loss(log_ratio, rows["advantage"], acting, self.settings.clip_param)
        return loss, masked_mean(entropies, acting)

    def load(self, actor: Policy, weights: Mapping[str, np.ndarray]) -> None:
        """Loads the critic at the width at which it was saved, whatever `min_critic_width` is now."""
        own = self.critic.state_dict(prefix="objective.critic.")
        if any(name in weights and weights[name].shape != each.shape for name, each in own.items()):
            widths = [len(weights[name]) for name in own.keys() & weights.keys() if HIDDEN_BIAS.match(name)]
            self.critic = self._new_critic(actor, min(widths, default=0)).to(self.value_mean.device)
        super().load(actor, weights)

    def _new_critic(self, actor: Policy, min_width: int) -> SharedNetwork | SeparateNetworks:
        """A network like the actor's, but at least `min_width` wide if it has many inputs."""
        group, architecture = self._group, self.settings.architecture()
        architecture["recurrent"] = False  # the critic reads the actor's memory instead
        state_size = self.state.size if self.state else 0
        # A Sequence always counts as many, so that the width stays if `max_observed_rows` is raised.
        if group.obs_size + group.image_bytes + state_size > FEW_INPUTS or rows_of(group):
            architecture["fcnet_hiddens"] = [max(each, min_width) for each in architecture["fcnet_hiddens"]]
        return agent_network(group, 1, architecture, actor.memory_size, state_size)

    def _value_loss(self, rows: Batch[Tensor]) -> Tensor:
        """The mean of (V(s) - target)^2 / 2, or its clipped form.

        Absent agents are fitted too, so that their last actions get credit for what the team earns later.
        """
        fitted = rows["acted"] & ~self._borrows_value(rows["present"])
        value, target = self._value(rows), rows["target"]
        if self.settings.clip_value_loss:
            return clipped_value_loss(value, rows["old_value"], target, fitted, self.settings.clip_param)
        return td_loss(value, target, fitted)

    def _value(self, rows: Batch[Tensor]) -> Tensor:
        """The critic's value `[..., N]` for each agent, in the standardised units of `target`."""
        rows = rows | {"extra": rows["memory"]}
        if self.state is not None:
            rows["common"] = self.state(rows)
        return self.critic(rows).squeeze(-1)

    def _borrows_value(self, present: Tensor) -> Tensor:
        """Which agents take their teammates' value: absent ones, whose own critic cannot see the team."""
        if self.state is not None or self.settings.individual_rewards:
            return present.new_zeros(())
        return ~present & present.any(-1, keepdim=True)

    def _log_probs(self, actor: StochasticActor, stream: Batch[Tensor]) -> Tensor:
        """The log-probabilities `[R, N]` of a stream's actions under the present weights."""
        windows = (map_columns(lambda column: column[:, None], chunk) for chunk in self._chunks(stream))
        return torch.cat([actor.likelihood(actor.network(rows), rows)[0][:, 0] for rows in windows])

    def _chunks(self, stream: Batch[Tensor]) -> list[Batch[Tensor]]:
        """The stream in pieces, so that a batch of images needs no more memory than an update does."""
        size, rows = 4 * self.settings.minibatch_size, len(stream["acted"])
        return [map_columns(itemgetter(slice(at, at + size)), stream) for at in range(0, rows, size)]


class MAPPOObjective(PPOObjective):
    """PPO's advantages and loss, with a critic that also sees the global state."""

    uses_state = True


def off_policy_correction(log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """A factor on lambda `[R, 1]` and a weight on advantages `[R, N]`, for rows that older weights sampled.

    `log_ratio` `[R, N]` is log(present policy / sampling policy). As in V-trace (Espeholt et al. 2018), the
    trace is cut by min(1, ratio) of the team's next joint action. As in decoupled PPO (Hilton et al. 2022),
    the caller centres the clip on the present policy, and the weight is each agent's ratio, capped.
    """
    trace = log_ratio.sum(1, keepdim=True).clamp(max=0).exp().roll(-1, 0)
    return trace, log_ratio.exp().clamp(max=MAX_IMPORTANCE_WEIGHT)


def standardized(advantage: Tensor, mask: Tensor, floor: Tensor) -> Tensor:
    """(A - mean(A)) / max(std(A), floor), with the statistics of the entries in `mask`.

    Without the floor, a batch with no reward would blow the critic's noise up to a full-size gradient.
    """
    centred = advantage - masked_mean(advantage, mask)
    return centred / (masked_mean(centred.square(), mask).sqrt().maximum(floor) + 1e-8)


def reward_range(reward: Tensor, acted: Tensor) -> Tensor:
    """The range of a batch's scaled rewards, capped at 1. It is 1 if they are all equal.

    It scales the floor under the advantages, so that a large constant bonus does not hide small differences.
    """
    paid = reward.where(acted, masked_mean(reward, acted))
    span = paid.amax() - paid.amin()
    return span.clamp(max=1).where(span > 0, 1)
