"""Resizing, `perception` and frame stacking. Layouts record them, so that a saved policy does the same."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.frames import Ranges, channels_last, entry_key, frame_axes, frame_shape
from marl.envs.specs.groups import Agent, Team
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.spaces import Layout, bytes_of, image_axes, is_grid, is_image_shape, leaves_of, size_of
from marl.errors import ConfigError

MOST_CHANNELS = 4  # that OpenCV resizes at once
# From frames [B, H, W, channels], and the values of black and white, to their features.
See = Callable[[np.ndarray, float, float], np.ndarray]


class Perceiving(NamedTuple):
    """What a team's layouts need to know of `perception`."""

    entries: Sequence[Ranges]  # by slot
    feature_shape: Callable[[np.ndarray, float, float], list[int]]  # of one frame [H, W, channels]
    keeps_frames: bool  # for fine-tuning


class Part(NamedTuple):
    """A leaf of an observation, and where it lies in an agent's rows: in `obs` or in `pixels`."""

    leaf: Layout
    raw_column: str
    raw_span: slice
    column: str
    span: slice  # of its whole stack
    kept: slice | None  # in `pixels`: the stack of frames behind its features, while fine-tuning


def processed_team(team: Team, options: EnvOptions, perceiving: Perceiving | None = None) -> Team:
    """The team with its layouts as the policy sees them. The state is only resized."""
    grids, size = options.conv_grids, options.image_size
    if grids is None:
        grids = not team.everyone.image_bytes
    shapes: dict[str, list[int]] = {}  # of the features, by kind of frame

    def observed(slot: int, leaf: Layout, key: str) -> Layout:
        if not (perceiving and key in perceiving.entries[slot]):
            return _processed(leaf, grids, size, options.frame_stack)
        frame = _frame(leaf, size, perceiving.entries[slot][key])
        if repr(frame) not in shapes:
            blank = np.zeros((1, math.prod(frame_shape(frame))), np.uint8 if "image" in frame else np.float32)
            shapes[repr(frame)] = perceiving.feature_shape(channels_last(blank, frame)[0], *frame["range"])
        shape = [options.frame_stack] * (options.frame_stack > 1) + shapes[repr(frame)]
        return {"source": leaf, "frames": options.frame_stack, "frame": frame, "shape": shape}

    agents = []
    for slot, agent in enumerate(team.agents):
        layout = _mapped(agent.observation, partial(observed, slot))
        kept = sum(map(_kept_bytes, leaves_of(layout))) if perceiving and perceiving.keeps_frames else 0
        agents.append(replace(agent, observation=layout, frame_bytes=kept))
    result = replace(
        team, agents=agents, state=_mapped(team.state, lambda leaf, _: _processed(leaf, grids, size, 1))
    )
    if options.conv_grids and not any(map(is_grid, result.leaves)):
        raise ConfigError("conv_grids is set, but no observation is a Box of 2 to 4 axes, at least 4 x 4.")
    if size and not (result.has_pictures or perceiving):
        raise ConfigError(
            "resize_images is set, but the env has no uint8 image. For a Box of floats, set conv_grids too."
        )
    return result


def raw_team(team: Team) -> Team:
    """The team with the env's original layouts."""

    def raw(layout: Layout) -> Layout:
        return _mapped(layout, lambda leaf, _: _source(leaf))

    agents = [replace(agent, observation=raw(agent.observation), frame_bytes=0) for agent in team.agents]
    return replace(team, agents=agents, state=raw(team.state))


def parts_of(agent: Agent) -> list[Part]:
    """The parts of a processed agent's observation."""
    return list(_parts(agent.observation, bool(agent.frame_bytes)))


class Preprocessor:
    """Turns the observations of `envs` envs into the layouts of the processed `team`.

    `see` gets each new frame once, in one batch with all the others of its kind.
    """

    def __init__(self, team: Team, envs: int, see: See | None = None) -> None:
        self._team, self._active, self._see = team, team != raw_team(team), see
        everyone, shape = team.everyone, (envs, len(team.agents))
        self._parts, self._state_parts = list(map(parts_of, team.agents)), list(_parts(team.state, False))
        self._stacks = any(leaf.get("frames", 1) > 1 for leaf in team.leaves)
        self._known = np.zeros(shape, bool)  # whether an agent has been seen in this episode
        if self._stacks:  # each agent's latest stack
            self._latest: dict[str, np.ndarray] = {
                "obs": np.zeros((*shape, everyone.obs_size), np.float32),
                "pixels": np.zeros((*shape, everyone.image_bytes), np.uint8),
            }

    def begin(self, obs_batch: ObsBatch, envs: np.ndarray) -> ObsBatch:
        """Processes the first observations of these envs' new episodes, one row each."""
        self._known[envs] = False
        return self._process(obs_batch, envs) if self._active else obs_batch

    def advance(self, obs_batch: ObsBatch, envs: np.ndarray) -> ObsBatch:
        """Processes the next observations of these envs. An absent agent's stack is left unchanged."""
        return self._process(obs_batch, envs) if self._active else obs_batch

    def _process(self, raw: ObsBatch, envs: np.ndarray) -> ObsBatch:
        obs_batch = ObsBatch.empty(self._team, len(envs))
        obs_batch.present, obs_batch.cut, obs_batch.action_mask = raw.present, raw.cut, raw.action_mask
        for part in self._state_parts if len(envs) else ():
            name = "state" if part.column == "obs" else "state_pixels"
            vars(obs_batch)[name][:, part.span] = _resized(vars(raw)[name][:, part.raw_span], part.leaf)
        observing = raw.present | raw.cut
        rows_of = {slot: rows for slot, own in enumerate(observing.T) if len(rows := np.flatnonzero(own))}
        newest = {
            (slot, place): _resized(vars(raw)[part.raw_column][rows, slot, part.raw_span], part.leaf)
            for slot, rows in rows_of.items()
            for place, part in enumerate(self._parts[slot])
        }
        features = self._features(newest)
        for slot, rows in rows_of.items():
            store: Mapping[str, np.ndarray] = self._latest if self._stacks else vars(obs_batch)
            own, known = envs[rows] if self._stacks else rows, self._known[envs[rows], slot]
            stacks = {name: store[name][own, slot] for name in ("obs", "pixels")}
            for place, part in enumerate(self._parts[slot]):
                frame = newest[slot, place]
                _push(features.get((slot, place), frame), stacks[part.column][:, part.span], known)
                if part.kept:
                    _push(np.ascontiguousarray(frame).view(np.uint8), stacks["pixels"][:, part.kept], known)
            for name, stack in stacks.items():
                vars(obs_batch)[name][rows, slot] = stack
                if self._stacks:
                    self._latest[name][own, slot] = stack
        self._known[envs] |= observing
        return obs_batch

    def _features(self, newest: Mapping[tuple[int, int], np.ndarray]) -> dict[tuple[int, int], np.ndarray]:
        """The flat features of the frames among these rows, by slot and place in the observation."""
        alike: dict[str, tuple[Layout, list[tuple[int, int]]]] = {}
        for slot, place in newest:
            if "frame" in (leaf := self._parts[slot][place].leaf):
                alike.setdefault(repr(leaf["frame"]), (leaf, []))[1].append((slot, place))
        features: dict[tuple[int, int], np.ndarray] = {}
        for leaf, keys in alike.values():
            frames = channels_last(np.concatenate([newest[key] for key in keys]), leaf["frame"])
            edges = np.cumsum([len(newest[key]) for key in keys])[:-1]
            features.update(zip(keys, np.split(self._seen(frames, leaf), edges), strict=True))
        return features

    def _seen(self, frames: np.ndarray, leaf: Layout) -> np.ndarray:
        assert self._see, "this team sees through `perception`, and there is no model"
        low, high = leaf["frame"]["range"]
        return self._see(frames, low, high).reshape(len(frames), -1)


class _Blind(Preprocessor):
    """Gives zeros for all features."""

    def _seen(self, frames: np.ndarray, leaf: Layout) -> np.ndarray:
        return np.zeros((len(frames), size_of(leaf) // leaf["frames"]), np.float32)


def processed_marks(team: Team, marks: ObsBatch) -> ObsBatch:
    """Marks on the raw columns, moved to the processed `team`'s columns. Features get none."""
    count = len(marks.present)
    return _Blind(team, count).begin(marks, np.arange(count))


def _parts(layout: Layout, keeps_frames: bool) -> Iterator[Part]:
    raw_ends, ends, kept_end = {"obs": 0, "pixels": 0}, {"obs": 0, "pixels": 0}, bytes_of(layout)

    def take(leaf: Layout, used: dict[str, int]) -> tuple[str, slice]:
        column = "pixels" if "image" in leaf else "obs"
        start, used[column] = used[column], used[column] + bytes_of(leaf) + size_of(leaf)
        return column, slice(start, used[column])

    for leaf in leaves_of(layout):
        size = _kept_bytes(leaf) if keeps_frames else 0
        kept, kept_end = slice(kept_end, kept_end + size) if size else None, kept_end + size
        yield Part(leaf, *take(_source(leaf), raw_ends), *take(leaf, ends), kept)


def _kept_bytes(leaf: Layout) -> int:
    return leaf["frames"] * (bytes_of(leaf["frame"]) + 4 * size_of(leaf["frame"])) if "frame" in leaf else 0


def _push(frames: np.ndarray, stacks: np.ndarray, known: np.ndarray) -> None:
    """Pushes flat frames onto their stacks, in place. An episode's first frame fills its stack."""
    if (size := frames.shape[1]) < stacks.shape[1]:
        repeated = np.tile(frames, stacks.shape[1] // size - 1)
        stacks[:, :-size] = np.where(known[:, None], stacks[:, size:], repeated)
    stacks[:, stacks.shape[1] - size :] = frames


def resizing(leaf: Layout) -> tuple[list[int], list[int], list[int]] | None:
    """The raw shape of a leaf that is resized, its height and width axes from the end, and their sizes."""
    if "axes" not in (leaf := leaf.get("frame", leaf)):
        return None
    before, after = frame_shape(_source(leaf)), frame_shape(leaf)
    axes = [axis - len(after) for axis in leaf["axes"]]  # negative, so that a stack axis does not shift them
    size = [after[axis] for axis in axes]
    return None if size == [before[axis] for axis in axes] else (before, axes, size)


def _resized(rows: np.ndarray, leaf: Layout) -> np.ndarray:
    if not (change := resizing(leaf)):
        return rows
    before, axes, size = change

    import cv2  # slow to load

    images = np.moveaxis(rows.reshape(-1, *before), axes, [1, 2])
    planes = images.reshape(*images.shape[:3], -1)
    result = np.empty((len(rows), *size, planes.shape[-1]), rows.dtype)
    for image, small in zip(planes, result, strict=True):
        for start in range(0, planes.shape[-1], MOST_CHANNELS):
            some = slice(start, start + MOST_CHANNELS)
            part = np.ascontiguousarray(image[..., some])
            # Averaging would turn an infinite depth into a NaN.
            is_finite = part.dtype.kind != "f" or np.isfinite(part).all()
            method = cv2.INTER_AREA if is_finite else cv2.INTER_NEAREST
            small[..., some] = cv2.resize(part, size[::-1], interpolation=method).reshape(*size, -1)
    result = result.reshape(len(rows), *size, *images.shape[3:])
    return np.moveaxis(result, [1, 2], axes).reshape(len(rows), -1)


def _processed(leaf: Layout, grids: bool, size: Sequence[int] | None, frames: int) -> Layout:
    result: Layout = {"source": leaf, "frames": frames}
    if "sizes" in leaf:
        result |= {"sizes": leaf["sizes"] * frames, "starts": leaf["starts"] * frames}
        return leaf if frames == 1 else result
    image, shape = "image" in leaf, list(frame_shape(leaf))
    grid = grids and leaf.keys() == {"shape"} and is_image_shape(shape)
    if not (grid or frames > 1 or (size and image)):
        return leaf
    stack = [frames] if frames > 1 else []
    if grid or image:
        axes = _grid_axes(shape) if grid else image_axes(shape)
        if size:
            shape[axes[0]], shape[axes[1]] = size
        result["axes"] = [len(stack) + axis for axis in axes]
    result["image" if image else "shape"] = stack + shape
    return result


def _grid_axes(shape: Sequence[int]) -> tuple[int, int]:
    """A grid's height and width axes. It may have more channels than rows, so prefer a square pair."""
    count = len(shape)
    if count > 2 and shape[-3] != shape[-2] == shape[-1]:
        return count - 2, count - 1
    return image_axes(shape)


def _frame(leaf: Layout, size: Sequence[int] | None, value_range: list[float]) -> Layout:
    """The layout of what the model is given for this leaf: one frame, after any `resize_images`."""
    shape = list(frame_shape(leaf))
    axes = frame_axes(shape)
    if size:
        shape[axes[0]], shape[axes[1]] = size
    frame: Layout = {"source": leaf, "axes": list(axes), "range": value_range}
    frame["image" if "image" in leaf else "shape"] = shape
    return frame


def _source(leaf: Layout) -> Layout:
    return leaf.get("source", leaf)


def _mapped(layout: Layout, function: Callable[[Layout, str], Layout], path: str = "") -> Layout:
    """The layout with each leaf replaced by what `function` makes of it and its dotted key."""
    if "entries" in layout:
        return {
            "entries": [
                [key, _mapped(inner, function, entry_key(path, key))] for key, inner in layout["entries"]
            ]
        }
    return function(layout, path)
