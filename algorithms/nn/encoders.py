"""From flat rows of floats and bytes to features: normalisers, CNNs, or the user's own network."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from marl.algorithms.nn.normalizers import InputNormalizer, NormalizedActivation
from marl.config.architecture import Architecture
from marl.envs.registry import find_callable
from marl.envs.specs.groups import Group
from marl.envs.specs.spaces import NOTHING, Layout, bytes_of, image_axes, leaves_of, size_of
from marl.errors import ConfigError
from marl.sampling.batch import Batch

SAMPLED_IMAGES = 16  # of each stream: a few are plenty for a mean over all their pixels


class Picture(NamedTuple):
    """An image in a row of bytes, or a grid in a row of floats."""

    is_grid: bool
    start: int
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # the height and the width

    @property
    def span(self) -> slice:
        """The picture's columns in the row."""
        return slice(self.start, self.start + math.prod(self.shape))


def _pictures(layout: Layout) -> list[Picture]:
    found, floats, pixels = [], 0, 0
    for leaf in leaves_of(layout):
        if "image" in leaf:
            axes = leaf.get("axes") or image_axes(leaf["image"])
            found.append(Picture(False, pixels, tuple(leaf["image"]), tuple(axes)))
        elif "axes" in leaf:
            found.append(Picture(True, floats, tuple(leaf["shape"]), tuple(leaf["axes"])))
        floats, pixels = floats + size_of(leaf), pixels + bytes_of(leaf)
    return found


class ImageEncoder(nn.Module):
    """A CNN for one picture."""

    slots: Tensor  # the agents that see it; a list as an index would be copied to the GPU at each use

    def __init__(self, picture: Picture, slots: list[int], width: int, architecture: Architecture) -> None:
        super().__init__()
        self.register_buffer("slots", torch.tensor(slots), persistent=False)
        self._shape = shape = picture.shape
        self._axes = [1 + axis for axis in picture.axes]
        sides = [shape[axis] for axis in picture.axes]
        channels = math.prod(shape) // math.prod(sides)
        self.normalizer = InputNormalizer(channels, architecture=architecture, is_image=not picture.is_grid)
        # Each cell of a small grid counts, so it is not halved.
        usual = [[16, 3, 1]] if picture.is_grid and max(sides) <= 16 else _filters(sides)
        layers: list[nn.Module] = []
        for outputs, kernel, stride in architecture["conv_filters"] or usual:
            padding = max(kernel - stride + 1, 0) // 2
            layers += [nn.Conv2d(channels, outputs, kernel, stride, padding), nn.ReLU()]
            channels, sides = outputs, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
            if min(sides) < 1:
                raise ConfigError(f"model_config.conv_filters shrinks an image of shape {shape} to nothing.")
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * math.prod(sides), width))

    def forward(self, pixels: Tensor) -> Tensor:
        """The code `[B, width]` of the picture's columns `[B, size]`."""
        return self.layers(self.normalizer(self._channels_last(pixels)).permute(0, 3, 1, 2))

    def update_normalizers(self, pixels: Tensor, counted: Tensor) -> None:
        """Updates the channels' statistics from a few of the pictures."""
        every = math.ceil(len(pixels) / SAMPLED_IMAGES) | 1
        while math.gcd(every, len(self.slots)) > 1:  # the agents' pictures alternate, and all must be sampled
            every += 2
        self.normalizer.update(self._channels_last(pixels[::every]), counted[::every, None, None, None])

    def _channels_last(self, pixels: Tensor) -> Tensor:
        images = pixels.unflatten(1, self._shape).movedim(self._axes, [1, 2])
        return images.reshape(*images.shape[:3], -1)


def _filters(sides: Sequence[int]) -> list[list[int]]:
    """Halves an image until it is about 6 pixels wide. A large one is quartered first, to stay quick."""
    long, short = max(sides), min(sides)
    filters: list[list[int]] = []
    while long > 6 and short >= 4:
        stride = 4 if short >= 32 and not filters else 2
        filters.append([32 if filters else 16, 2 * stride, stride])
        long, short = long // stride, short // stride
    return filters or [[16, 3, 1]]


class Encoder(nn.Module):
    """The default encoder of N layouts: a normaliser for numbers, and CNNs for pictures."""

    columns: Tensor | None
    cnns: Sequence[ImageEncoder]

    def __init__(self, layouts: Sequence[Layout], width: int, architecture: Architecture) -> None:
        super().__init__()
        self.layouts = layouts
        self._floats, self._width = max(map(size_of, layouts)), width
        # Agents share a CNN for pictures that have the same shape and the same place in their rows.
        self._pictures: dict[Picture, list[int]] = {}
        flat = np.arange(self._floats) < np.array(list(map(size_of, layouts)))[:, None]
        for slot, layout in enumerate(layouts):
            for picture in _pictures(layout):
                self._pictures.setdefault(picture, []).append(slot)
                if picture.is_grid:
                    flat[slot, picture.span] = False
        # [N, count]: where there are grids, the columns outside them. Padding repeats another column.
        count, columns = int(flat.sum(1).max()), None
        alike = all(layout == layouts[0] for layout in layouts)
        if any(picture.is_grid for picture in self._pictures):
            columns = torch.tensor(np.argsort(~(flat[:1] if alike else flat), kind="stable")[:, :count])
        self.register_buffer("columns", columns, persistent=False)
        # Where spaces differ, a column means something else to each agent.
        shape = [count] if alike else [len(layouts), count]
        self.normalizer = InputNormalizer(*shape, architecture=architecture)
        cnns = [
            ImageEncoder(picture, slots, width, architecture) for picture, slots in self._pictures.items()
        ]
        self.add_module("cnns", nn.ModuleList(cnns))
        if cnns:  # Q-learning's noisy updates kill nearly all of a plain ReLU's units here
            normalizes = architecture.get("layer_norm", False) and architecture.get("image_layer_norm", False)
            self.code_activation = NormalizedActivation(None, normalizes)
        self.size = count + width if cnns else count

    def forward(self, obs: Tensor, pixels: Tensor, present: Tensor) -> Tensor:
        """Features `[..., N, size]`: standardised numbers, then the sum of the pictures' codes."""
        features = self.normalizer(self._numbers(obs))
        if self._pictures:
            codes = features.new_zeros(*present.shape, self._width)
            for cnn, slots, images in self._each_picture(obs, pixels):
                codes[..., slots, :] += cnn(images).view(*present.shape[:-1], len(slots), -1)
            features = torch.cat([features, self.code_activation(codes)], -1)
        return features.where(present.unsqueeze(-1), 0)

    def update_normalizers(self, obs: Tensor, pixels: Tensor, counted: Tensor) -> None:
        """Updates the normalisers from the rows that are `counted` `[..., N]`."""
        self.normalizer.update(self._numbers(obs), counted.unsqueeze(-1))
        for cnn, slots, images in self._each_picture(obs, pixels):
            cnn.update_normalizers(images, counted[..., slots].flatten())

    def _numbers(self, obs: Tensor) -> Tensor:
        if self.columns is None:
            return obs[..., : self._floats]
        return obs.gather(-1, self.columns.expand(*obs.shape[:-1], -1))

    def _each_picture(self, obs: Tensor, pixels: Tensor) -> list[tuple[ImageEncoder, Tensor, Tensor]]:
        found = []
        for cnn, (picture, slots) in zip(self.cnns, self._pictures.items(), strict=True):
            columns = (obs if picture.is_grid else pixels)[..., picture.span]
            if len(slots) < len(self.layouts):  # choosing copies the pictures, which takes long
                columns = columns.index_select(-2, cnn.slots)
            found.append((cnn, cnn.slots, columns.flatten(0, -2)))
        return found


class UserEncoder(nn.Module):
    """The user's module as an encoder. It sees observations in their own structure."""

    def __init__(self, layouts: Sequence[Layout], architecture: Architecture) -> None:
        super().__init__()
        self.layouts = layouts
        self._layout = layout = layouts[0]
        if any(other != layout for other in layouts):
            raise ConfigError(
                "model_config.encoder needs one observation space for the agents that share it. Split them "
                "with `groups`, or set share_weights=false."
            )
        self._floats, self._bytes = size_of(layout), bytes_of(layout)
        self.normalizer = InputNormalizer(self._floats, architecture=architecture)
        build = find_callable(architecture["encoder"], "model_config.encoder")
        self.module = build(_space_of(layout), **architecture["encoder_config"])
        if not isinstance(self.module, nn.Module):
            found = type(self.module).__name__
            raise ConfigError(f"model_config.encoder built a {found}, not a torch module.")
        self.eval()
        with torch.no_grad():
            trial = self.module(_unflatten(layout, torch.zeros(2, self._floats), torch.zeros(2, self._bytes)))
        if not (isinstance(trial, Tensor) and trial.ndim == 2 and len(trial) == 2):
            got = list(trial.shape) if isinstance(trial, Tensor) else f"a {type(trial).__name__}"
            raise ConfigError(f"model_config.encoder must return [batch, features], but for 2 it gave {got}.")
        self.size = trial.shape[1]

    def train(self, mode: bool = True) -> Self:
        """Keeps dropout and batch statistics off, so that the learner's policy is the one that acted."""
        self.module.eval()
        for part in self.module.modules():
            if isinstance(part, nn.RNNBase):  # in eval mode, cuDNN refuses its backward pass
                part.training, part.dropout = True, 0.0
        return self

    def forward(self, obs: Tensor, pixels: Tensor, present: Tensor) -> Tensor:
        """The module's features `[..., N, size]`, and zeros for absent agents."""
        absent = ~present.unsqueeze(-1)
        values = self.normalizer(obs[..., : self._floats]).masked_fill_(absent, 0).flatten(0, -2)
        features = self.module(_unflatten(self._layout, values, pixels[..., : self._bytes].flatten(0, -2)))
        return features.unflatten(0, present.shape).masked_fill(absent, 0)

    def update_normalizers(self, obs: Tensor, pixels: Tensor, counted: Tensor) -> None:
        """Updates the normaliser from the rows that are `counted` `[..., N]`."""
        self.normalizer.update(obs[..., : self._floats], counted.unsqueeze(-1))


def _is_tuple(layout: Layout) -> bool:
    return all(key == index for index, (key, _) in enumerate(layout["entries"]))


def _space_of(layout: Layout) -> spaces.Space:
    if "entries" in layout:
        parts = [(key, _space_of(inner)) for key, inner in layout["entries"]]
        return spaces.Tuple(part for _, part in parts) if _is_tuple(layout) else spaces.Dict(parts)
    if "image" in layout:
        return spaces.Box(0, 1, tuple(layout["image"]))
    return spaces.Box(-np.inf, np.inf, tuple(layout.get("shape", [size_of(layout)])))


def _unflatten(layout: Layout, values: Tensor, pixels: Tensor) -> object:
    if "entries" in layout:
        inner = dict(layout["entries"])
        floats = values.split([size_of(each) for each in inner.values()], 1)
        images = pixels.split([bytes_of(each) for each in inner.values()], 1)
        parts = map(_unflatten, inner.values(), floats, images)
        return tuple(parts) if _is_tuple(layout) else dict(zip(inner, parts, strict=True))
    if "image" in layout:
        return pixels.unflatten(1, layout["image"]) / 255
    return values.reshape(values.shape[0], *layout.get("shape", [-1]))


class StateEncoder(nn.Module):
    """Encodes the env's global state. If the env has none, it encodes the group's joined observations."""

    def __init__(self, group: Group, width: int, architecture: Architecture) -> None:
        super().__init__()
        self._joined = group.state == NOTHING
        layouts = [agent.observation for agent in group.agents] if self._joined else [group.state]
        self.encoder = Encoder(layouts, width, architecture)
        self.size = len(layouts) * self.encoder.size

    def forward(self, rows: Batch[Tensor]) -> Tensor:
        """Features `[..., size]`."""
        return self.encoder(*self._inputs(rows)).flatten(-2)

    def update_normalizers(self, stream: Batch[Tensor]) -> None:
        """Updates the normalisers from newly sampled rows."""
        values, pixels, known = self._inputs(stream)
        self.encoder.update_normalizers(values, pixels, known & stream["acted"].any(-1, keepdim=True))

    def _inputs(self, rows: Batch[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        if self._joined:
            return rows["obs"], rows["pixels"], rows["present"]
        always = torch.ones_like(rows["present"][..., :1])
        return rows["state"].unsqueeze(-2), rows["state_pixels"].unsqueeze(-2), always
