"""A model's inputs and outputs: arrays, nested in dicts, lists and tuples, whose first axis is the batch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Call = tuple[tuple[Any, ...], dict[str, Any]]  # positional and named inputs


def map_leaves(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            key: map_leaves(function, item, *(each[key] for each in others)) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [map_leaves(function, *row) for row in zip(value, *others, strict=True)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return function(value, *others)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def batch_size(value: Any) -> int | None:
    """None unless all its arrays agree on one."""
    sizes = {len(leaf) if leaf.ndim else None for leaf in leaves(value) if _is_array(leaf)}
    return sizes.pop() if len(sizes) == 1 else None


def rows(value: Any, start: int, stop: int) -> Any:
    return map_leaves(lambda leaf: leaf[start:stop] if _is_array(leaf) else leaf, value)


def copy(value: Any) -> Any:
    """For a call that may be made again, since a module may change its input in place."""

    def copied(leaf: Any) -> Any:
        return leaf.clone() if torch.is_tensor(leaf) else leaf.copy("K") if _is_array(leaf) else leaf

    return map_leaves(copied, value)


def join(values: Sequence[Any]) -> Any:
    def joined(first: Any, *rest: Any) -> Any:
        if isinstance(first, torch.Tensor):
            return torch.cat([first, *rest])
        return np.concatenate([first, *rest]) if _is_array(first) else first

    return map_leaves(joined, *values)


def signature(value: Any) -> Hashable:
    """Equal for values that can be joined."""

    def kind(leaf: Any) -> Any:
        if _is_array(leaf):
            return f"{leaf.dtype} {leaf.shape[1:]}"
        return leaf if isinstance(leaf, str | int | float | None) else id(leaf)

    return repr(map_leaves(kind, value))


def agree(value: Any, reference: Any, tolerance: float) -> bool:
    """Whether each array is within `tolerance` of the reference's largest value, and all else is equal."""

    def close(leaf: Any, wanted: Any) -> bool:
        if not _is_array(wanted):
            return bool(leaf == wanted)
        leaf, wanted = (each.cpu().numpy() if torch.is_tensor(each) else each for each in (leaf, wanted))
        if leaf.shape != wanted.shape or wanted.dtype.kind != "f":
            return np.array_equal(leaf, wanted)
        largest = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
        return np.allclose(leaf, wanted, 0, tolerance * largest, equal_nan=True)

    try:
        return all(leaves(map_leaves(close, value, reference)))
    except (ValueError, KeyError, TypeError, AttributeError):  # another structure
        return False


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | torch.Tensor)
