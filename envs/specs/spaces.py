"""How observation spaces map to flat arrays. Layouts are plain data, so that checkpoints can hold them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypedDict

import numpy as np
from gymnasium import spaces

from marl.envs.specs.options import MAX_OBSERVED_ROWS
from marl.errors import ConfigError

EnvValue: TypeAlias = Any  # an observation, action, reward, info or space, in a user's env's own structure


class Layout(TypedDict, total=False):
    """An observation space as plain data. It has one of `entries`, `shape`, `image` and `sizes`."""

    entries: list[list[Any]]  # for a Dict or a Tuple: pairs of a key and a Layout
    shape: list[int]  # the shape of a float array
    image: list[int]  # the shape of a uint8 image
    sizes: list[int]  # the sizes of discrete values, which are one-hot encoded
    starts: list[int]  # their lowest values
    row: "Layout"  # with `shape`: one item of a padded Sequence
    stacked: bool  # whether that Sequence stores each field as one array
    source: "Layout"  # the original layout, if preprocessing changed it
    frames: int  # the number of stacked frames
    axes: list[int]  # the height and width axes; a float array with these is a grid, for a CNN
    frame: "Layout"  # with `shape`: these are the features of `perception`, which is given such frames
    range: list[float]  # in a `frame`: the values of black and white


NOTHING: Layout = {"entries": []}
MASK_KEY = "action_mask"
MASK_KEYS = (MASK_KEY, "action_masks", "avail_actions")  # in order of priority
SMALLEST_IMAGE = 4
ADVICE = {
    "Graph": "Give its nodes as a Sequence, or as a padded Box of shape (count, features), and set "
    "model_config.attention_dim.",
    "Text": "Leave it out of the observation space, or give it as a Discrete, or as a Box that holds its "
    "embedding (see marl.load_model).",
    "Sequence": "Give its images as one uint8 Box, padded with black ones.",
}


def layout_of(space: spaces.Space, rows: int = MAX_OBSERVED_ROWS, hides_state: bool = False) -> Layout:
    """The layout of a Gymnasium space. A Sequence is padded to `rows`.

    Any `action_mask` entry is left out. With `hides_state`, so is a `state` entry next to `obs`.
    """
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        image = space.dtype == np.uint8 and is_image_shape(space.shape)
        return {"image": list(space.shape)} if image else {"shape": list(space.shape)}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return {"sizes": np.ravel(sizes).tolist(), "starts": np.ravel(space.start).tolist()}
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = observed_parts(space, hides_state)
        return {"entries": [[key, layout_of(inner, rows, hides_state)] for key, inner in parts]}
    if isinstance(space, spaces.Sequence):
        row = layout_of(space.feature_space, rows, hides_state)
        if not bytes_of(row):
            # One more column marks the real rows, since those may be zeros too.
            return {"shape": [rows, size_of(row) + 1], "row": row, "stacked": space.stack}
    advice = ADVICE.get(
        type(space).__name__,
        "Use a Box, Discrete, MultiDiscrete, MultiBinary or Sequence, or a Dict or Tuple of those.",
    )
    raise ConfigError(f"Unsupported observation space {space!r}. {advice}")


def observed_parts(space: spaces.Space, hides_state: bool = False) -> list[tuple[Hashable, spaces.Space]]:
    """The keys and spaces of the entries that a layout keeps of a Dict or a Tuple. Other spaces have none."""
    if not isinstance(space, spaces.Dict):
        return list(enumerate(space)) if isinstance(space, spaces.Tuple) else []
    hidden = (MASK_KEY, "state") if hides_state and carries_state(space) else (MASK_KEY,)
    return [(key, inner) for key, inner in space.items() if key not in hidden]


def bounds_of(space: spaces.Space, layout: Layout) -> np.ndarray:
    """The space's lower and upper bounds, `[2, size]`, for each column of its flattened floats."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [bounds_of(space[key], inner) for key, inner in layout["entries"]]
        return np.concatenate([np.zeros((2, 0)), *parts], 1)
    if isinstance(space, spaces.Sequence):
        row = np.append(bounds_of(space.feature_space, layout["row"]), [[0], [1]], 1)
        return np.tile(row, layout["shape"][0])
    if isinstance(space, spaces.Box) and "shape" in layout:
        return np.stack([space.low.ravel(), space.high.ravel()])
    return np.array([[0], [1]]).repeat(size_of(layout), 1)


def space_like(value: object) -> spaces.Space:
    """Infers a space from `value`, for an env that declares no state space."""
    if isinstance(value, dict):
        return spaces.Dict({key: space_like(item) for key, item in value.items()})
    if isinstance(value, tuple):
        return spaces.Tuple(map(space_like, value))
    array = plain_array(value)
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape)


def carries_state(space: spaces.Space) -> bool:
    """Whether the space is a Dict with `obs` and `state`, as envs for RLlib's old QMIX have."""
    return isinstance(space, spaces.Dict) and {"obs", "state"} <= set(space.keys())


def image_axes(shape: Sequence[int]) -> tuple[int, int]:
    """Which axes are the height and the width. The others are channels, or a stack of frames."""
    count = len(shape)
    channels_last = count > 2 and shape[-3] >= min(shape[-2:])
    return (count - 3, count - 2) if channels_last else (count - 2, count - 1)


def is_image_shape(shape: Sequence[int]) -> bool:
    """Whether an array of this shape could go through a CNN."""
    return 2 <= len(shape) <= 4 and min(shape[axis] for axis in image_axes(shape)) >= SMALLEST_IMAGE


def size_of(layout: Layout) -> int:
    """The layout's flattened size in floats. Images are not counted: see `bytes_of`."""
    if "entries" in layout:
        return sum(size_of(inner) for _, inner in layout["entries"])
    return math.prod(layout["shape"]) if "shape" in layout else sum(layout.get("sizes", []))


def resized(layout: Layout, value: EnvValue = None) -> Layout:
    """The layout with the length of each set (a 2-D Box) taken from `value`, or 0 without a value."""
    if "entries" in layout:
        parts = [(key, inner, None if value is None else value[key]) for key, inner in layout["entries"]]
        return {"entries": [[key, resized(inner, own)] for key, inner, own in parts]}
    if len(layout.get("shape", ())) == 2 and (value is None or "row" not in layout):
        return layout | {"shape": [0 if value is None else len(value), layout["shape"][1]]}
    return layout


def leaves_of(layout: Layout) -> list[Layout]:
    """The layout's leaves, in column order."""
    if "entries" in layout:
        return [leaf for _, inner in layout["entries"] for leaf in leaves_of(inner)]
    return [layout]


def is_grid(leaf: Layout) -> bool:
    """Whether the leaf is a float array that goes through a CNN."""
    return "axes" in leaf and "shape" in leaf


def bytes_of(layout: Layout) -> int:
    """The total size of the layout's images, in bytes."""
    return sum(math.prod(leaf["image"]) for leaf in leaves_of(layout) if "image" in leaf)


def sample_of(value: object, name: str) -> dict[str, np.ndarray]:
    """Any value as named arrays that NumPy can save without a pickle."""
    if isinstance(value, dict):
        return {k: a for key, item in value.items() for k, a in sample_of(item, f"{name}.{key}").items()}
    with suppress(ValueError, TypeError, RuntimeError):
        if (array := np.array(plain_array(value))).dtype.kind in "biuf":
            return {name: array}
    return {name: np.array(repr(value)[:10_000])}


def find_mask(observation: object, info: object, keys: Sequence[str] = MASK_KEYS) -> object:
    """An agent's action mask, from its observation or else its info; None if it has none.

    With `action_mask` as the only key, as before checkpoint format 6, a nested one does not count.
    """
    places = [each for each in (observation, info) if isinstance(each, Mapping) and each]
    for key in keys:
        for place in places:
            if key in place:
                return place[key]
    if len(keys) > 1 and isinstance(observation, Mapping):  # a layout leaves out a nested one too
        parts = (each for each in observation.values() if isinstance(each, Mapping))
        if len(nested := [each[MASK_KEY] for each in parts if MASK_KEY in each]) == 1:
            return nested[0]
    return None


def plain_array(value: object) -> np.ndarray:
    """`value` as a NumPy array, even if it is a torch tensor on a GPU."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
