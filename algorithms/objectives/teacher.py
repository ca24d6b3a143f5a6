"""Learning from a teacher that gives a cost for every option, as AggreVaTeD does (Sun et al. 2017)."""

import torch
from torch import Tensor

from marl.algorithms.losses import lambda_returns, masked_mean
from marl.algorithms.nn.actors import legal_actions
from marl.envs.specs.groups import Group
from marl.envs.specs.targets import predicted, spans
from marl.errors import ConfigError
from marl.sampling.batch import Batch


class Teacher:
    """The env's targets with `loss: cost`. A Teacher with no such target is falsy."""

    def __init__(self, group: Group) -> None:
        names = [name for name in group.targets if name not in predicted(group.targets)]
        self._targets = [(group.targets[name], spans(group.targets)[name]) for name in names]
        self._shape = group.action_width, group.choices
        for name in names:
            if not group.is_discrete:
                raise ConfigError(f"auxiliary_targets.{name} prices options, so actions must be discrete.")
            if group.targets[name]["size"] != group.action_width * group.choices:
                raise ConfigError(
                    f"auxiliary_targets.{name}.size must be {group.action_width * group.choices}: a cost for "
                    f"each of {group.choices} options, in each of {group.action_width} choices."
                )

    def __bool__(self) -> bool:
        return bool(self._targets)

    def costs(self, stream: Batch[Tensor]) -> Tensor:
        """Each option's discounted cost `[R, N, K, A]`: centred in each choice, and scaled to size 1."""
        acting, sums = (stream["acted"] & stream["present"]).unsqueeze(-1), []
        ends = stream["terminated"].unsqueeze(-1)[None], stream["acted"].unsqueeze(-1)[None]
        for target, span in self._targets:
            given = self._centred(stream["targets"][..., span], stream).where(acting, 0)[None]
            summed = lambda_returns(given, *ends, torch.zeros_like(given), target.get("discount", 0.0), 1.0)
            sums.append(target["weight"] * summed[0])
        costs = torch.stack(sums).sum(0)
        size = masked_mean(costs.square(), acting).sqrt()
        return (costs / (size + 1e-8)).unflatten(-1, self._shape)

    def _centred(self, costs: Tensor, stream: Batch[Tensor]) -> Tensor:
        """The costs minus their choice's mean. An illegal option, or one with no cost given, gets 0."""
        costs = costs.unflatten(-1, self._shape)
        known = costs.isfinite() & legal_actions(stream)
        mean = costs.where(known, 0).sum(-1, keepdim=True) / known.sum(-1, keepdim=True).clamp(min=1)
        return (costs - mean).where(known, 0).flatten(-2)
