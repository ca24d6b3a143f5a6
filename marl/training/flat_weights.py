"""A module's weights as one vector. For a small network, a call for each tensor costs more than the sums."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

KEPT_MASKS = 4


class FlatWeights:
    """A module's trainable parameters, which become views of one `vector`."""

    def __init__(self, module: nn.Module) -> None:
        named = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self._parameters = list(named.values())
        self.layout: list[list[Any]] = [
            [name, each.numel()] for name, each in named.items()
        ]  # in the order of `vector`
        self.vector = nn.Parameter(torch.cat([each.detach().flatten() for each in self._parameters]))
        parts = self.vector.data.split([each.numel() for each in self._parameters])
        self._views = [part.view(each.shape) for part, each in zip(parts, self._parameters, strict=True)]
        self._masks: dict[tuple[bool, ...], Tensor] = {}
        self._link()

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient of `loss` as one vector, which is also left in `vector.grad`."""
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._parameters]
        self.vector.grad = torch.cat([part.flatten() for part in parts])
        self._link()  # a network may move its weights, as `flatten_parameters` does, and would stop learning
        return self.vector.grad

    def reached(self) -> Tensor:
        """1 for each weight of a parameter that the last loss depends on, and 0 for the rest."""
        flags = tuple(each.grad is not None for each in self._parameters)
        if flags not in self._masks:
            self._masks = dict(list(self._masks.items())[-KEPT_MASKS:])
            parts = zip(self._parameters, flags, strict=True)
            self._masks[flags] = torch.cat([each.new_full((each.numel(),), flag) for each, flag in parts])
        return self._masks[flags]

    @property
    def all_reached(self) -> bool:
        """Whether the last loss depends on every parameter."""
        return all(each.grad is not None for each in self._parameters)

    def arranged(self, saved: Tensor, layout: Sequence[Sequence[Any]] | None, added_size: int) -> Tensor:
        """A vector of that `layout`, in this one's order, with zeros for new parameters.

        Before format 5 none was saved: the order is this one's, but the last `added_size` may be missing.
        """
        if layout is None:
            if (missing := len(self.vector) - len(saved)) not in (0, added_size):
                raise ValueError(f"It has {len(saved):,} weights, not {len(self.vector):,}.")
            return nn.functional.pad(saved, (0, missing))
        names, sizes = zip(*layout, strict=True)
        parts = dict(zip(names, saved.split(list(sizes)), strict=True))
        if wrong := [name for name, size in self.layout if name in parts and len(parts[name]) != size]:
            raise ValueError(f"{wrong[0]} has another size.")
        return torch.cat([parts.get(name, saved.new_zeros(size)) for name, size in self.layout])

    def _link(self) -> None:
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)


@contextmanager
def held_still(vector: nn.Parameter, optimizer: torch.optim.Optimizer, idle: Tensor | None) -> Iterator[None]:
    """Undoes a step for the weights that are `idle`, and for their moments.

    In one vector a missing gradient is 0, and momentum would go on moving its weights.
    """
    if idle is None:
        yield
        return
    moments = [each for each in optimizer.state[vector].values() if isinstance(each, Tensor)]
    tensors = [vector.data, *(each for each in moments if each.shape == vector.shape)]
    before = [each.clone() for each in tensors]
    yield
    for tensor, old in zip(tensors, before, strict=True):
        torch.where(idle, old, tensor, out=tensor)


class FlatAdam(torch.optim.Adam):
    """Adam on one vector. Its kernel can skip a step by itself, so the host need not wait to know."""

    def __init__(self, vector: nn.Parameter, eps: float) -> None:
        super().__init__([vector], eps=eps, fused=True)

    @torch.no_grad()
    def step_unless(self, skipped: Tensor) -> None:
        """Takes a step, unless the boolean `skipped` holds."""
        (group,) = self.param_groups
        (vector,), (beta1, beta2) = group["params"], group["betas"]
        if not (state := self.state[vector]):
            moments = {name: torch.zeros_like(vector) for name in ("exp_avg", "exp_avg_sq")}
            state |= {"step": vector.new_zeros(()), **moments}
        state["step"] += ~skipped
        # What `step` calls, which takes `found_inf` only from a GradScaler.
        torch._fused_adam_(
            [vector], [vector.grad], [state["exp_avg"]], [state["exp_avg_sq"]], [], [state["step"]],
            lr=group["lr"], beta1=beta1, beta2=beta2, weight_decay=group["weight_decay"], eps=group["eps"],
            amsgrad=False, maximize=False, found_inf=skipped.float(),
        )  # fmt: skip
