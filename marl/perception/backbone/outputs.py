"""From a model's output to features: finding its feature map, and pooling that."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from marl.errors import ConfigError
from marl.perception.backbone.inputs import resampled
from marl.perception.backbone.settings import GRID

DEPTH = "predicted_depth"
MAP_OUTPUTS = ("encoder_last_hidden_state", "last_hidden_state", DEPTH)  # of a Hub model, by priority
MOST_EXTRA_TOKENS = 8  # before the patches: a class token, and any registers


def chosen_output(output: object, name: str | None) -> Tensor:
    """The output of this `name`, or else a Hub model's feature map, or else the first tensor."""
    if isinstance(output, Mapping):
        if name := name or next(filter(output.__contains__, MAP_OUTPUTS), None):
            output = output[name].unsqueeze(1) if name == DEPTH else output[name]
        else:
            output = list(output.values())
    if isinstance(output, list | tuple) and output:
        return chosen_output(output[0], None)
    if not isinstance(output, Tensor):
        raise ConfigError(
            f"perception: the model gives a {type(output).__name__}, not a tensor. Set perception.layer to "
            "one of its submodules."
        )
    return output


def pooled(output: Tensor, picture: Sequence[int], patch: int | None, pooling: object) -> Tensor:
    """The features `[B, rows, columns, C]` or `[B, F]` of a map `[B, C, H, W]`, of tokens, or of the rest.

    An output `[B, T, C]` counts as the tokens of a `picture` of this size only if `patch` is known. Or else,
    if it has the picture's size, it is a map with one channel, such as depth.
    """
    output, maps, extra = output.float(), None, 0
    if output.ndim == 4:
        maps = output
    elif output.ndim == 3 and patch and (grid := _token_grid(output.shape[1], picture, patch)):
        extra = output.shape[1] - math.prod(grid)
        maps = output[:, extra:].unflatten(1, grid).permute(0, 3, 1, 2)
    elif list(output.shape[1:]) == list(picture):
        maps = output.unsqueeze(1)
    if pooling == "cls" and extra:
        return output[:, 0]
    if maps is None and pooling in (None, "none"):
        return output.unsqueeze(-1).flatten(1)
    if maps is None or pooling == "cls":
        lacking = "no class token" if pooling == "cls" else "no feature map"
        raise ConfigError(
            f"perception.pooling={pooling}: the model's output {list(output.shape[1:])} has {lacking}. "
            "Choose another perception.layer or pooling, or give a transformer's perception.patch_size."
        )
    if pooling in ("mean", "max"):
        return (torch.mean if pooling == "mean" else torch.amax)(maps, (2, 3))
    sides = [int(side) for side in maps.shape[2:]]
    if pooling != "none":
        cells = pooling if isinstance(pooling, list) else [min(side, GRID) for side in sides]
        if cells[0] > sides[0] or cells[1] > sides[1]:
            raise ConfigError(
                f"perception.pooling={cells} is finer than the model's feature map, which is {sides}. Choose "
                "a coarser grid, an earlier perception.layer or a larger perception.size."
            )
        if sides[0] % cells[0] or sides[1] % cells[1]:
            maps = resampled(maps, *map(_averaging, sides, cells))
        else:  # the same, and faster
            maps = torch.nn.functional.avg_pool2d(maps, (sides[0] // cells[0], sides[1] // cells[1]))
    return maps.permute(0, 2, 3, 1).contiguous()


def _token_grid(tokens: int, picture: Sequence[int], patch: int) -> list[int] | None:
    """The rows and columns of the patches among the tokens. Some models merge patches, halving each side."""
    grid = [int(side) // patch for side in picture]
    padded = [-(-int(side) // patch) for side in picture]  # as Swin has it, where others drop the rest
    while math.prod(grid) > max(tokens, 1):
        grid, padded = ([-(-side // 2) for side in each] for each in (grid, padded))
        if math.prod(padded) == tokens:
            return padded
    most_extra = MOST_EXTRA_TOKENS if patch > 1 else 0
    return grid if all(grid) and tokens - math.prod(grid) <= most_extra else None


def _averaging(side: int, cells: int) -> np.ndarray:
    """The weights `[cells, side]` of adaptive average pooling."""
    cell, place = np.arange(cells)[:, None], np.arange(side)
    inside = (place >= cell * side // cells) & (place < -(-(cell + 1) * side // cells))
    return inside / inside.sum(1, keepdims=True)
