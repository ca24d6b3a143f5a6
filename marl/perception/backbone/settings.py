"""The keys of `perception`. Checking them needs no torch."""

import importlib.util
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from marl.errors import ConfigError
from marl.schema import values as kinds
from marl.schema.section import Section, Values, setting

HUB = "hf:"
GRID = 4  # the most rows and columns that a feature map keeps by default
FINE_TUNING_LR = 1e-5
POOLINGS = ("mean", "max", "cls", "none")
# The keys that decide what the features mean, besides the model's weights.
READING_KEYS = {"layer", "pooling", "size", "crop", "mean", "std", "patch_size"}


def _source(value: Any) -> object:
    if callable(value):
        module, name = getattr(value, "__module__", "__main__"), getattr(value, "__qualname__", "<instance>")
        if module == "__main__" or "<" in name:
            raise ValueError("other processes must be able to import it, so move it to the top of a module")
        return f"{module}:{name}"
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _name(value: object) -> object:
    return str(value) if type(value) is int else value


def _one_or_more(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _square(value: object) -> object:
    return [value, value] if isinstance(value, int) else value


def _pooling(value: Any) -> object:
    grid = _square(value)
    if isinstance(grid, list | tuple) and len(grid) == 2 and all(type(n) is int and n > 0 for n in grid):
        return list(grid)
    if value not in POOLINGS:
        raise ValueError(f"it is a grid such as [4, 4], or one of {', '.join(POOLINGS)}")
    return value


def _parts(value: Any) -> object:
    if isinstance(value, bool):
        return value
    names = list(map(_name, value if isinstance(value, list | tuple) else [value]))
    if not (names and all(isinstance(name, str) and name for name in names)):
        raise ValueError("it is true, false, or the names of the submodules to train")
    return names


def _per_channel(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value] * 3


Source = Annotated[str, BeforeValidator(_source)]
Name = Annotated[str, BeforeValidator(_name), Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_one_or_more), Field(min_length=1)]
Number = Annotated[float, Field(allow_inf_nan=False)]
ImageSize = Annotated[
    list[Annotated[kinds.Count, Field(ge=4, le=4096)]],
    Field(min_length=2, max_length=2),
    BeforeValidator(_square),
]
THREE = Field(min_length=3, max_length=3)


class Perception(Section):
    """`perception`: the vision model through which the policy sees the env's images."""

    model: Source = setting("", "`hf:OWNER/NAME`, a model file or folder, or `module:callable`. Required.")
    weights: Source | None = setting(None, "A weights file to load into the model.")
    observed: Names | None = setting(
        None,
        "The observation's entries that go through the model, such as `camera` or `sensors.left`. Default: "
        "every [image](#images).",
        alias="keys",
    )
    layer: Name | None = setting(
        None,
        "The submodule or named output that gives the features. Later layers do not run. Default: the last "
        "feature map of a Hub or timm model, and any other model's own output.",
    )
    pooling: Annotated[Any, PlainValidator(_pooling)] | None = setting(
        None,
        "Averages the feature map into `[rows, columns]`. Or `mean` or `max` of the whole map, `cls` for the "
        f"class token, or `none`. Default: at most `[{GRID}, {GRID}]`.",
    )
    size: ImageSize | None = setting(
        None,
        "The `[height, width]` of the model's input. Default: any size that its file fixes, or else "
        "`resize_images`, the model's own size, or the frame's.",
    )
    crop: Annotated[list[kinds.Count], Field(min_length=4, max_length=4)] | None = setting(
        None, "The part of each frame to keep, as `[top, bottom, left, right]` in pixels."
    )
    mean: Annotated[list[Number], BeforeValidator(_per_channel), THREE] | None = setting(
        None, "Subtracted from red, green and blue, which run from 0 to 1. Default: the model's own, or 0."
    )
    std: Annotated[list[kinds.PositiveAmount], BeforeValidator(_per_channel), THREE] | None = setting(
        None, "Divides them after that. Default: the model's own, or 1."
    )
    value_range: Annotated[list[Number], Field(min_length=2, max_length=2)] | None = setting(
        None,
        "The values that become black and white, in an image that is not uint8. Default: its space's bounds.",
        alias="range",
    )
    patch_size: kinds.PositiveCount | None = setting(
        None, "The side of a transformer's patches, for a model that does not declare it."
    )
    half: bool = setting(False, "Runs the runners' model in half precision on a GPU.")
    fine_tune: Annotated[Any, PlainValidator(_parts)] = setting(
        False, "[Trains the model](#fine-tuning): `true` for all of it, or the names of its submodules."
    )
    lr: kinds.Schedule | None = setting(
        None, f"The learning rate of `fine_tune`, or a schedule. Default: {FINE_TUNING_LR:.5f}."
    )

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if not self.model:
            raise ValueError("it needs a `model`, such as hf:facebook/dinov2-small")
        if self.lr is not None and not self.fine_tune:
            raise ValueError("`lr` is for fine-tuning; set `fine_tune` too, or remove it")
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both `mean` and `std`, or neither")
        if self.crop and not (self.crop[0] < self.crop[1] and self.crop[2] < self.crop[3]):
            raise ValueError("`crop` is [top, bottom, left, right], with top < bottom and left < right")
        if self.value_range and self.value_range[0] >= self.value_range[1]:
            raise ValueError("`range` is [low, high], with low < high")
        return self

    @property
    def kind(self) -> Literal["hub", "code", "file"]:
        """What `model` names. A folder counts as a file."""
        if self.model.startswith(HUB):
            return "hub"
        return "code" if re.fullmatch(r"[\w.]+:[\w.]+", self.model) else "file"

    def reading(self) -> Values:
        """The settings that decide what the features mean."""
        return self.model_dump(include=READING_KEYS)

    def with_absolute_paths(self) -> Self:
        """The same settings, for use from any working folder."""
        paths = {"model": self.model if self.kind == "file" else None, "weights": self.weights}
        found = {key: os.path.abspath(os.path.expanduser(path)) for key, path in paths.items() if path}
        return self.model_copy(update=found)

    def check_installed(self) -> None:
        """Refuses a file or a package that is missing, without loading any."""
        whole = self.with_absolute_paths()
        if whole.weights and not os.path.isfile(whole.weights):
            raise ConfigError(f"perception.weights: there is no file {whole.weights}.")
        if self.kind == "file" and not os.path.exists(whole.model):
            raise ConfigError(
                f"perception: there is no file {whole.model}. Name a Hugging Face repo as {HUB}OWNER/NAME, "
                "and your own code as module:callable."
            )
        is_repo = self.kind == "hub" or os.path.isdir(whole.model)
        package = "transformers" if is_repo else "onnxruntime" if self.model.endswith(".onnx") else ""
        if package and not importlib.util.find_spec(package):
            raise ConfigError(
                f"perception: {self.model} needs {package}. Run: pip install 'marl-sim[models]'"
            )


def as_mapping(value: object) -> object:
    """`perception` as a mapping, for which the model alone may stand. `none` and `false` turn it off."""
    if value is False or value == "none":
        return None
    return {"model": value} if isinstance(value, str | os.PathLike) or callable(value) else value
