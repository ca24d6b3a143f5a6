"""The rows that sampling produces and losses take.

A stream is a Batch whose arrays are `[R, ...]`. Each env's steps follow one another, so the row after one
that `acted` holds its next observation. A row that did not act only supplies that: after a truncation, before
a fault and at the end of a fragment. Losses take windows of a stream, `[B, T, ...]`. The keys are stored in
checkpoints.
"""

from collections.abc import Callable
from typing import Generic, TypedDict, TypeVar, cast

Array = TypeVar("Array")
Other = TypeVar("Other")


class Batch(TypedDict, Generic[Array], total=False):
    """One group's columns, as NumPy arrays or tensors. Shapes are one row's, for N agents."""

    obs: Array  # [N, D]
    pixels: Array  # uint8 [N, P]
    state: Array  # [S]
    state_pixels: Array  # uint8 [Q]
    present: Array  # [N]
    action_mask: Array  # [N, K, A]
    action: Array  # [N, K]
    log_prob: Array  # [N]
    reward: Array  # [1], or [N] with individual rewards
    terminated: Array  # shaped as `reward`
    acted: Array  # shaped as `reward`
    memory: Array  # [N, H]: the GRU's state before the row; H is 0 without one
    fresh: Array  # []: the row does not follow the one before, so a GRU starts from `memory`
    fresh_on_host: (
        Array  # a copy, added by a learner on a GPU, which must not wait to learn the pieces' sizes
    )
    waited: Array  # [N]: the steps since an absent agent acted, whose `obs` and `action` are from then; or 0
    seam: Array  # []: k on a fragment's last row, -k on the row that repeats it in the next one, else 0
    skip: Array  # []: added by replay: how many rows to pass over to reach this one's next
    recorded: Array  # [1]: added by a replay learner with `input`: the window comes from that
    targets: Array  # [N, T]: only where the env declares auxiliary ones; NaN where it gave none
    advantage: Array  # [N]: added by PPO
    target: Array  # [N]: added by PPO: its critic's target
    old_value: Array  # [N]: added by PPO: its critic's output before the round, with `clip_value_loss`
    cost: Array  # [N, K, A]: added by PPO, where the env has a teacher
    noise: Array  # [N, K]: uniform, added by SAC
    seen: Array  # [N]: whose observations a network reads, if more than the `present`
    extra: Array  # [N, X]: more inputs of a critic
    common: Array  # [C]: more inputs of a critic, the same for every agent
    best: Array  # [N]: for a user's mixer: each agent's highest value
    taken: Array  # [N, 1]: for a user's mixer: the action whose value is mixed
    features: Array  # [N, F]: for a user's loss: the inputs of the actor's last layer
    state_in: Array  # RLlib's name for `memory`, in `forward_inference`


def columns(batch: Batch[Array]) -> dict[str, Array]:
    """The same dict, typed for loops over its keys."""
    return cast("dict[str, Array]", batch)


def map_columns(function: Callable[[Array], Other], batch: Batch[Array]) -> Batch[Other]:
    """A batch of what `function` makes of each column."""
    return cast("Batch[Other]", {name: function(column) for name, column in columns(batch).items()})
