"""Operations on a model's inputs and outputs: arrays, batch axis first, nested in dicts, lists and tuples."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch

Nested = Any  # what a user's model takes or returns
Call = tuple[tuple[object, ...], dict[str, object]]  # positional and named inputs


def map_leaves(function: Callable[..., object], value: object, *others: Nested) -> Nested:
    """Maps `function` over the leaves of `value` and `others` together. Any Mapping becomes a plain dict."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item, *(o[key] for o in others)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, *row) for row in zip(value, *others, strict=True)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return function(value, *others)


def leaves(value: object) -> list[object]:
    """The leaves of a nested value, in order."""
    found: list[object] = []
    map_leaves(found.append, value)
    return found


def batch_size(value: object) -> int | None:
    """The length of the arrays' first axis, or None if they disagree or there are none."""
    sizes = {len(leaf) if leaf.ndim else None for leaf in leaves(value) if _is_array(leaf)}
    return sizes.pop() if len(sizes) == 1 else None


def rows(value: object, start: int, stop: int) -> Nested:
    """Slices every array to `[start:stop]`."""
    return map_leaves(lambda leaf: leaf[start:stop] if _is_array(leaf) else leaf, value)


def copy(call: Call) -> Call:
    """Copies a call's arrays so that it can be retried, since a module may modify its input in place."""

    def copied(leaf: object) -> object:
        if isinstance(leaf, np.ndarray):
            return leaf.copy("K")
        return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(copied, call)


def join(values: Sequence[object]) -> Nested:
    """Concatenates the arrays of several nested values. Other leaves are taken from the first value."""

    def joined(first: object, *rest: Nested) -> object:
        if isinstance(first, torch.Tensor):
            return torch.cat([first, *rest])
        return np.concatenate([first, *rest]) if _is_array(first) else first

    return map_leaves(joined, *values)


def signature(value: object) -> Hashable:
    """A key that is equal for values that can be concatenated into one batch."""

    def kind(leaf: object) -> object:
        if _is_array(leaf):
            return f"{leaf.dtype} {leaf.shape[1:]}"
        return leaf if isinstance(leaf, str | int | float | None) else id(leaf)

    return repr(map_leaves(kind, value))


def agree(value: object, reference: object, tolerance: float) -> bool:
    """Whether arrays match within `tolerance` x the reference's largest value, and all else is equal."""

    def is_close(leaf: Nested, wanted: Nested) -> bool:
        if not _is_array(wanted):
            return bool(leaf == wanted)
        leaf, wanted = (each.cpu().numpy() if torch.is_tensor(each) else each for each in (leaf, wanted))
        if leaf.shape != wanted.shape or wanted.dtype.kind != "f":
            return np.array_equal(leaf, wanted)
        largest = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
        return np.allclose(leaf, wanted, 0, tolerance * largest, equal_nan=True)

    try:
        return all(leaves(map_leaves(is_close, value, reference)))
    except (ValueError, KeyError, TypeError, AttributeError):  # the structures differ
        return False


def _is_array(leaf: object) -> TypeGuard[np.ndarray | torch.Tensor]:
    return isinstance(leaf, np.ndarray | torch.Tensor)
