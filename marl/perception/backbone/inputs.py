"""A model's own preprocessing, as torch operations that run on its device and export with it."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from marl.devices.transfer import to_device
from marl.errors import ConfigError, WeightsError
from marl.perception.backbone.settings import Perception
from marl.perception.formats import hub_processor

PROBE_SIDE = 61  # of the plain pictures that a processor is tried on; no model has this size
TIMM_FILTERS = {"bicubic": Image.Resampling.BICUBIC, "nearest": Image.Resampling.NEAREST}


class InputFormat(NamedTuple):
    """What a model takes: `rgb @ mixing + offset` for colours from 0 to 1, in a picture of `size`."""

    mixing: np.ndarray  # [3, 3]
    offset: np.ndarray  # [3]
    size: list[int] | None = None  # None keeps the frame's
    resample: int = Image.Resampling.BILINEAR

    @classmethod
    def standardizing(cls, mean: Any, std: Any) -> "InputFormat":
        """The format that subtracts `mean` from each channel, and divides it by `std`."""
        return cls(np.diag(1 / np.asarray(std)), -np.asarray(mean) / std)


def input_format(model: nn.Module, repo: str, settings: Perception, resized: list[int] | None) -> InputFormat:
    """The model's own format, with the settings' changes. `resized` is the run's `resize_images`."""
    own = InputFormat.standardizing([0.0] * 3, [1.0] * 3)
    if repo:
        try:
            own = _of_processor(hub_processor(repo), repo)
        except WeightsError as error:
            if settings.mean is None:
                raise ConfigError(f"{error} Or give perception.mean and perception.std.") from None
    elif isinstance(timm := getattr(model, "pretrained_cfg", None), dict) and "mean" in timm:
        own = InputFormat.standardizing(timm["mean"], timm["std"])._replace(
            size=list(timm["input_size"][1:]), resample=TIMM_FILTERS.get(timm["interpolation"], own.resample)
        )
    if settings.mean is not None:
        own = InputFormat(*InputFormat.standardizing(settings.mean, settings.std)[:2], *own[2:])
    sides = list(getattr(model, "input_shape", ()))[2:]
    fixed = sides if len(sides) == 2 and all(type(side) is int for side in sides) else None
    return own._replace(size=settings.size or fixed or (None if resized else own.size))


def _of_processor(processor: Any, repo: str) -> InputFormat:
    """Reads the format from what a Hub processor makes of plain colours, since each has its own keys."""
    colours = np.array([[0, 0, 0], *(255 * np.eye(3)), [51, 102, 153]], np.uint8)
    pictures = [Image.new("RGB", (PROBE_SIDE, PROBE_SIDE), tuple(each)) for each in colours.tolist()]
    given = np.asarray(processor(images=pictures, return_tensors="pt")["pixel_values"], np.float64)
    if given.shape[:2] == (len(colours), 3) and given.ndim == 4:
        height, width = given.shape[2:]
        black, *primaries, mixed = given[:, :, height // 2, width // 2]
        mixing = np.stack(primaries) - black
        if np.allclose(colours[-1] / 255 @ mixing + black, mixed, atol=0.01 * np.abs(mixing).max()):
            size = None if height == width == PROBE_SIDE else [height, width]
            timm = getattr(processor, "data_config", {}).get("interpolation", "")
            resample = TIMM_FILTERS.get(timm, getattr(processor, "resample", None))
            return InputFormat(
                mixing, black, size, Image.Resampling.BILINEAR if resample is None else resample
            )
    raise WeightsError(
        f"The image processor of {repo} does more than resize and normalise. Use another model."
    )


def as_pictures(frames: Tensor, low: float, high: float, form: InputFormat, crop: list[int] | None) -> Tensor:
    """Frames `[B, H, W, 1 or 3 or 4]` as RGB pictures `[B, 3, *size]`, from 0 at `low` to 1 at `high`."""
    if crop:
        frames = frames[:, crop[0] : crop[1], crop[2] : crop[3]]
    pictures = ((frames[..., :3].permute(0, 3, 1, 2).float() - low) / (high - low)).clamp(0, 1)
    if form.size and form.size != list(pictures.shape[2:]):
        sides = zip(pictures.shape[2:], form.size, strict=True)
        rows, columns = (_resampling(int(before), after, form.resample) for before, after in sides)
        pictures = resampled(pictures, rows, columns).clamp(0, 1)
    return pictures.expand(-1, 3, -1, -1)


def normalized(pictures: Tensor, form: InputFormat) -> Tensor:
    """RGB pictures `[B, 3, H, W]` in the model's own units."""
    with torch.autocast(pictures.device.type, enabled=False):
        colours = _beside(pictures, form.mixing.T[None]) @ pictures.flatten(2)
    return (colours + _beside(pictures, form.offset[:, None])).reshape(pictures.shape)


def resampled(maps: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    """Maps `[..., H, W]` resized by the weights `rows` `[h, H]` and `columns` `[w, W]`.

    ONNX has no exact form of antialiasing or of adaptive pooling, but any runtime can multiply matrices.
    """
    with torch.autocast(maps.device.type, enabled=False):
        return _beside(maps, rows) @ maps @ _beside(maps, columns.T)


@functools.cache
def _resampling(before: int, after: int, resample: int) -> np.ndarray:
    """The weights `[after, before]` of one of Pillow's filters, which published models were trained with."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return np.array(identity.resize((before, after), resample))


def _beside(like: Tensor, values: np.ndarray) -> Tensor:
    return to_device(torch.from_numpy(np.array(values, np.float32, order="C")), like.device)
