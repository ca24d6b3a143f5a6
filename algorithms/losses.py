"""Returns and losses, as pure functions. Shapes: `[B, T, N]` for batch, time and agents."""

import math

import torch
from torch import Tensor, nn

HUBER_DELTA = 10.0


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """sum(mask * values) / max(sum(mask), 1). `mask` broadcasts to `values`."""
    return values.where(mask, 0).sum() / _count(mask, values)


def _count(mask: Tensor, values: Tensor) -> Tensor:
    return mask.expand_as(values).sum(dtype=values.dtype).clamp_(min=1)


def teammates_mean(values: Tensor, present: Tensor) -> Tensor:
    """For each absent agent, the mean of the `values` `[..., N]` of those present. It is 0 for the others.

    An independent learner cannot see the episode go on while it is absent. Its own value would drift from its
    teammates', and could make a death look better than it is.
    """
    mean = values.where(present, 0).sum(-1, keepdim=True) / present.sum(-1, keepdim=True).clamp(min=1)
    return mean.where(~present, 0)


def lambda_returns(
    reward: Tensor,
    terminated: Tensor,
    acted: Tensor,
    next_value: Tensor,
    gamma: float,
    lambda_: float | Tensor,
) -> Tensor:
    """TD(lambda) targets (Sutton and Barto 2018, eq. 12.18). Subtracting the values gives GAE's advantages.

        G_t = r_t + gamma * ((1 - lambda) * V_{t+1} + lambda * G_{t+1})

    After a termination G_t = r_t. Where the next row did not act (a truncation, or the end of the data),
    G_t = r_t + gamma * V_{t+1}. `next_value` is `[B, T, N]`; the others are that or `[B, T, 1]`.
    """
    continues, follows = _links(terminated, acted)
    carry = gamma * lambda_ * follows
    returns = reward.where(acted, 0) + (gamma - carry) * next_value.where(continues, 0)
    # G_t = returns_t + carry_t * G_{t+1}. Each pass doubles the steps that are folded in.
    reach = 1
    while reach < returns.shape[1]:
        returns[:, :-reach] += carry[:, :-reach] * returns[:, reach:]
        carry[:, :-reach] = carry[:, :-reach] * carry[:, reach:]
        reach *= 2
    return returns


def n_step_returns(
    reward: Tensor, terminated: Tensor, acted: Tensor, next_value: Tensor, gamma: float, steps: int
) -> Tensor:
    """G_t = r_t + ... + gamma^(n-1) * r_{t+n-1} + gamma^n * V_{t+n} (Sutton and Barto 2018, eq. 7.1).

    The sum stops early where an episode or the data ends. Shapes are as for `lambda_returns`.
    """
    continues, follows = _links(terminated, acted)
    reward = reward.where(acted, 0)
    returns = one_step = reward + gamma * next_value.where(continues, 0)
    for _ in range(steps - 1):
        returns = torch.where(follows, reward + gamma * returns.roll(-1, 1), one_step)
    return returns


def _links(terminated: Tensor, acted: Tensor) -> tuple[Tensor, Tensor]:
    """Whether a step has a future, and whether the next row is a step of it."""
    continues = acted & ~terminated
    return continues, continues & torch.cat([acted[:, 1:], torch.zeros_like(acted[:, :1])], 1)


def td_loss(value: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """The mean of (value - target)^2 / 2 over `mask`, which broadcasts to their `[B, T, N or 1]`."""
    squares = nn.functional.mse_loss(value.where(mask, 0), target.where(mask, 0), reduction="sum")
    return squares / (2 * _count(mask, value))


def conservative_loss(scores: Tensor, taken: Tensor, mask: Tensor) -> Tensor:
    """The mean over `mask` of logsumexp_a Q(s, a) - Q(s, the recorded a) (CQL, Kumar et al. 2020, eq. 4).

    `scores` are `[B, T, N, A]`, and FORBIDDEN for illegal actions. `taken` is `[B, T, N, 1]`.
    """
    return -masked_mean(scores.log_softmax(-1).gather(-1, taken).squeeze(-1), mask)


def clipped_value_loss(value: Tensor, before: Tensor, target: Tensor, mask: Tensor, clip: float) -> Tensor:
    """The mean of max(huber(V - y), huber(clip(V, before - c, before + c) - y)) (Yu et al. 2022).

    The tensors are `[B, T, N]`, and the mean is over `mask`. huber(x) is x^2 / 2 up to HUBER_DELTA, and
    linear beyond.
    """
    value, before, target = (each.where(mask, 0) for each in (value, before, target))
    free, clipped = (
        nn.functional.huber_loss(each, target, reduction="none", delta=HUBER_DELTA)
        for each in (value, value.clamp(before - clip, before + clip))
    )
    return masked_mean(free.maximum(clipped), mask)


def mixture_loss(components: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """-log sum_k pi_k N(target; mu_k, sigma_k), per number that `mask` keeps (Bishop 1994, eq. 29).

    `target` and `mask` are `[..., D]`. `components` `[..., K, 1 + 2D]` holds each one's logit, mu and log
    sigma. Sigma has a floor, or a target that is often exact would earn without bound.
    """
    size = target.shape[-1]
    logit, mean, log_sigma = components.split([1, size, size], -1)
    log_sigma = log_sigma.clamp(-2, 3)
    nll = ((target.unsqueeze(-2) - mean) * (-log_sigma).exp()).square() / 2 + log_sigma
    nll = (nll + math.log(2 * math.pi) / 2).where(mask.unsqueeze(-2), 0).sum(-1)
    return (logit.squeeze(-1).log_softmax(-1) - nll).logsumexp(-1).sum() / -_count(mask, target)


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor, mask: Tensor, clip: float) -> Tensor:
    """The mean of -min(ratio * A, clip(ratio, 1 - c, 1 + c) * A) (Schulman et al. 2017, eq. 7).

    The tensors are `[B, T, N]`, and the mean is over `mask`.
    """
    ratio, advantage = log_ratio.where(mask, 0).clamp(max=20).exp(), advantage.where(mask, 0)
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return surrogate.sum() / -_count(mask, surrogate)


def policy_change(log_ratio: Tensor, mask: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Two sums over `mask`: of ratio - 1 - log(ratio), and of the ratios outside 1 - c to 1 + c.

    The tensors are `[B, T, N]`. The first sum's mean estimates KL(old policy, new policy) (Schulman 2020).
    """
    log_ratio = log_ratio.detach().where(mask, 0).clamp_(max=20)
    change = log_ratio.expm1()
    return (change - log_ratio).sum(), change.abs_().gt_(clip).sum()


def explained_variance(value: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """1 - Var(target - value) / Var(target), over `mask`. It is 0 if the targets are all equal."""
    left, whole = (
        masked_mean((each - masked_mean(each, mask)).square(), mask) for each in (target - value, target)
    )
    rounding = (1e-6 * masked_mean(target, mask)).square()
    return (1 - left / whole).where(whole > rounding, 0)


def expected_cost(scores: Tensor, costs: Tensor, mask: Tensor) -> Tensor:
    """The mean over `mask` `[B, T, N]` of sum_k sum_a softmax(scores_k)_a * costs_ka (Sun et al. 2017).

    `scores` and `costs` are `[B, T, N, K, A]`, for K choices of A options.
    """
    return masked_mean((scores.softmax(-1) * costs).sum((-1, -2)), mask)
