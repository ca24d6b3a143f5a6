"""Which entries of an observation go through the `perception` model, and in what form."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from gymnasium import spaces

from marl.envs.specs.groups import Team
from marl.envs.specs.spaces import Layout, image_axes, is_image_shape
from marl.errors import ConfigError, nearest
from marl.perception.backbone.settings import Perception

Array = TypeVar("Array")
CHANNELS = (1, 3, 4)  # grey or depth, RGB and RGBA
# A Box that is not uint8 counts as an image from these sides on. A smaller one is more often a grid or a set.
LEAST_SIDE, LEAST_BARE_SIDE = 16, 32  # with and without an axis of channels
LARGEST_BOUND = 1e30  # some envs write float32's maximum for infinity
Ranges = dict[str, list[float]]  # by an entry's dotted key: the values of black and white


def seen_entries(team: Team, observed: Sequence[spaces.Space], settings: Perception) -> list[Ranges]:
    """For each agent, the entries that the model sees. Refuses any that it cannot take."""
    found, names, has_floats = [], dict[str, None](), False
    for agent, space in zip(team.agents, observed, strict=True):
        found.append(ranges := Ranges())
        for key, leaf, box in _entries(agent.observation, space):
            names[key] = None
            if key in settings.observed if settings.observed else _is_image(leaf):
                ranges[key] = _checked_range(key, leaf, box, settings)
                has_floats |= "image" not in leaf
    listed = f"Its entries are: {', '.join(names)}." if any(names) else "It is one array, with no keys."
    for key in settings.observed or ():
        if key not in names:
            raise ConfigError(
                f"perception.keys: the observation has no {key!r}.{nearest(key, names)} {listed}"
            )
    if not any(found):
        raise ConfigError(
            f"perception is set, but the observation holds no image. {listed} Make an image uint8, or name "
            "it in perception.keys."
        )
    if settings.value_range and not has_floats:
        raise ConfigError("perception.range is for images that are not uint8, and there is none. Remove it.")
    return found


def frame_axes(shape: Sequence[int]) -> tuple[int, int]:
    """The height and width axes of a frame that the model takes."""
    if len(shape) == 3 and (shape[0] in CHANNELS) != (shape[2] in CHANNELS):
        return (1, 2) if shape[0] in CHANNELS else (0, 1)
    return image_axes(shape)


def frame_shape(frame: Layout) -> list[int]:
    """The shape of an image or of a float array."""
    return frame["image"] if "image" in frame else frame["shape"]


def channels_last(rows: Array, frame: Layout) -> Array:
    """Flat frames `[R, size]` of this layout as `[R, H, W, channels]`, in NumPy or torch."""
    frames = rows.reshape(-1, *frame_shape(frame))  # type: ignore[attr-defined]
    if frames.ndim == 3:
        return frames[..., None]
    return frames.swapaxes(1, 2).swapaxes(2, 3) if frame["axes"][0] else frames


def _entries(
    layout: Layout, space: spaces.Space, path: str = ""
) -> Iterator[tuple[str, Layout, spaces.Space]]:
    if "entries" not in layout:
        yield path, layout, space
    for key, inner in layout.get("entries", ()):
        yield from _entries(inner, space[key], entry_key(path, key))  # type: ignore[index]


def entry_key(path: str, key: object) -> str:
    """The dotted key of an entry inside the entry `path`, which is empty for the whole observation."""
    return f"{path}.{key}" if path else str(key)


def _is_image(leaf: Layout) -> bool:
    if leaf.keys() != {"shape"} or len(shape := leaf["shape"]) not in (2, 3):
        return "image" in leaf
    side = min(shape[axis] for axis in frame_axes(shape))
    return side >= LEAST_BARE_SIDE if len(shape) == 2 else side >= LEAST_SIDE and _channels(shape) in CHANNELS


def _channels(shape: Sequence[int]) -> int:
    return 1 if len(shape) == 2 else shape[0 if frame_axes(shape)[0] else 2]


def _checked_range(key: str, leaf: Layout, box: spaces.Space, settings: Perception) -> list[float]:
    name = f"the entry {key!r}" if key else "the observation"
    others = ", or leave it out of perception.keys" if key else ""
    if leaf.keys() not in ({"shape"}, {"image"}) or not is_image_shape(shape := frame_shape(leaf)):
        raise ConfigError(f"perception: {name} is {box}, not an image. Leave it out of perception.keys.")
    if len(shape) == 4 or _channels(shape) not in CHANNELS or (frame_axes(shape)[0] and shape[0] == 4):
        raise ConfigError(
            f"perception: {name} has the shape {shape}, which looks like several frames. The model takes one "
            "grey, depth or RGB frame, or RGBA with its channels last. Give each camera its own key and use "
            f"frame_stack{others}."
        )
    bounds = [float(box.low.min()), float(box.high.max())] if isinstance(box, spaces.Box) else [0.0, 1.0]
    if "image" in leaf:  # a mask of zeros and ones would otherwise be black
        return [0.0, bounds[1] if 0 < bounds[1] < 255 else 255.0]
    low, high = settings.value_range or bounds
    if not (low < high and np.abs([low, high]).max() < LARGEST_BOUND):
        raise ConfigError(
            f"perception: {name} is an image of {box.dtype} with no finite bounds, so black and white are "
            f"unknown. Set perception.range=[low, high]{others}."
        )
    return [low, high]
