"""Resizing and frame stacking. A team's layouts record both, so that a saved policy does the same."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from marl.envs.specs.encoding import ObsBatch
from marl.envs.specs.groups import Team
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.spaces import Layout, bytes_of, image_axes, is_grid, is_image_shape, leaves_of, size_of
from marl.errors import ConfigError

MOST_CHANNELS = 4  # that OpenCV resizes at once


def processed_team(team: Team, options: EnvOptions) -> Team:
    """The team with its layouts as the policy sees them. The state is resized too, but not stacked."""
    grids = options.conv_grids
    if grids is None:
        grids = not team.everyone.image_bytes
    result = _mapped(
        team,
        lambda leaf: _processed(leaf, grids, options.image_size, options.frame_stack),
        lambda leaf: _processed(leaf, grids, options.image_size, 1),
    )
    if options.conv_grids and not any(map(is_grid, result.leaves)):
        raise ConfigError("conv_grids is set, but no observation is a Box of 2 to 4 axes, at least 4 x 4.")
    if options.image_size and not result.has_pictures:
        raise ConfigError(
            "resize_images is set, but the env has no uint8 image. For a Box of floats, set conv_grids too."
        )
    return result


def raw_team(team: Team) -> Team:
    """The team with the env's original layouts, before resizing and stacking."""
    return _mapped(team, _source, _source)


class Preprocessor:
    """Resizes and stacks the observations of `envs` envs into the layouts of the processed `team`."""

    def __init__(self, team: Team, envs: int) -> None:
        self._team, self._active = team, team != raw_team(team)
        everyone, shape = team.everyone, (envs, len(team.agents))
        self._stacks = any(leaf.get("frames", 1) > 1 for leaf in leaves_of(team.agents[0].observation))
        self._known = np.zeros(shape, bool)  # whether an agent has been seen in this episode
        if self._stacks:  # each agent's latest stack
            self._obs = np.zeros((*shape, everyone.obs_size), np.float32)
            self._pixels = np.zeros((*shape, everyone.image_bytes), np.uint8)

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
        state, unknown = (obs_batch.state, obs_batch.state_pixels), np.zeros(len(envs), bool)
        _push(self._team.state, (raw.state, raw.state_pixels), state, unknown)
        for slot, agent in enumerate(self._team.agents):
            rows = np.flatnonzero(raw.present[:, slot] | raw.cut[:, slot])
            own = envs[rows]
            if self._stacks:
                obs, pixels = self._obs[own, slot], self._pixels[own, slot]
            else:
                obs, pixels = obs_batch.obs[rows, slot], obs_batch.pixels[rows, slot]
            newest = raw.obs[rows, slot], raw.pixels[rows, slot]
            _push(agent.observation, newest, (obs, pixels), self._known[own, slot])
            obs_batch.obs[rows, slot], obs_batch.pixels[rows, slot] = obs, pixels
            self._known[own, slot] = True
            if self._stacks:
                self._obs[own, slot], self._pixels[own, slot] = obs, pixels
        return obs_batch


def _push(layout: Layout, raw: Sequence[np.ndarray], into: Sequence[np.ndarray], known: np.ndarray) -> None:
    """Pushes raw float and byte rows onto their frame stacks. An episode's first frame fills the stack."""
    if not len(known):
        return
    newest, stacks = list(raw), list(into)
    for leaf in leaves_of(layout):
        kind, measure = (1, bytes_of) if "image" in leaf else (0, size_of)
        frame, newest[kind] = np.split(newest[kind], [measure(_source(leaf))], 1)
        place, stacks[kind] = np.split(stacks[kind], [measure(leaf)], 1)
        if "axes" in leaf:
            frame = _resized(frame, leaf)
        repeated = np.tile(frame, leaf.get("frames", 1) - 1)
        older = np.where(known[:, None], place[:, frame.shape[1] :], repeated)
        place[...] = np.concatenate([older, frame], 1)


def _resized(rows: np.ndarray, leaf: Layout) -> np.ndarray:
    before, after = _shape(_source(leaf)), _shape(leaf)
    axes = [axis - len(after) for axis in leaf["axes"]]  # negative, so that a stack axis does not shift them
    size = [after[axis] for axis in axes]
    if size == [before[axis] for axis in axes]:
        return rows

    import cv2  # slow to load

    images = np.moveaxis(rows.reshape(-1, *before), axes, [1, 2])
    planes = images.reshape(*images.shape[:3], -1)
    result = np.empty((len(rows), *size, planes.shape[-1]), rows.dtype)
    for image, small in zip(planes, result, strict=True):
        for start in range(0, planes.shape[-1], MOST_CHANNELS):
            some = slice(start, start + MOST_CHANNELS)
            part = np.ascontiguousarray(image[..., some])
            # Averaging would turn an infinite depth into a NaN.
            method = cv2.INTER_AREA if np.isfinite(part).all() else cv2.INTER_NEAREST
            small[..., some] = cv2.resize(part, size[::-1], interpolation=method).reshape(*size, -1)
    result = result.reshape(len(rows), *size, *images.shape[3:])
    return np.moveaxis(result, [1, 2], axes).reshape(len(rows), -1)


def _processed(leaf: Layout, grids: bool, size: Sequence[int] | None, frames: int) -> Layout:
    result: Layout = {"source": leaf, "frames": frames}
    if "sizes" in leaf:
        result |= {"sizes": leaf["sizes"] * frames, "starts": leaf["starts"] * frames}
        return leaf if frames == 1 else result
    image, shape = "image" in leaf, list(_shape(leaf))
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


def _shape(leaf: Layout) -> list[int]:
    return leaf["image"] if "image" in leaf else leaf["shape"]


def _source(leaf: Layout) -> Layout:
    return leaf.get("source", leaf)


def _mapped(team: Team, observed: Callable[[Layout], Layout], of_state: Callable[[Layout], Layout]) -> Team:
    def mapped(layout: Layout, function: Callable[[Layout], Layout]) -> Layout:
        if "entries" in layout:
            return {"entries": [[key, mapped(inner, function)] for key, inner in layout["entries"]]}
        return function(layout)

    agents = [replace(agent, observation=mapped(agent.observation, observed)) for agent in team.agents]
    return replace(team, agents=agents, state=mapped(team.state, of_state))
