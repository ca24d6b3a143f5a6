"""A vision model with its preprocessing and pooling, as one module from frames to features."""

import inspect
import os
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from marl.devices.context import context
from marl.errors import ConfigError, nearest
from marl.perception.backbone.inputs import as_pictures, input_format, normalized
from marl.perception.backbone.outputs import MAP_OUTPUTS, chosen_output, pooled
from marl.perception.backbone.settings import Perception
from marl.perception.formats import Exported, Onnx, hub_origin, open_model
from marl.schema.section import Values

NAME = "perception"  # in the model's name, where others have that of their weights file
SEALED = torch.jit.ScriptModule | Exported | Onnx  # their submodules cannot be reached


class _Reached(Exception):
    """Carries the chosen layer's output out of the model, so that the later layers do not run."""


def _stop(module: nn.Module, inputs: object, output: object) -> None:
    raise _Reached(output)


def _built(build: Callable[[], object], name: str) -> object:
    """What the user's callable returns. Refuses one that cannot be called as it is."""
    if isinstance(build, nn.Module):
        raise ConfigError(f"perception: {name} is a model already. Name a function or class that builds it.")
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise ConfigError(
            f"perception: {name} is called with no arguments, but is {error}. Name a function that builds "
            "the model."
        ) from None
    return build()


def _show_all_patches(model: nn.Module) -> None:
    """A masked autoencoder drops and shuffles its patches at random, even in inference."""
    for part in model.modules():
        if hasattr(part, "random_masking"):
            vars(part)["random_masking"] = lambda patches, noise=None: (patches, None, None)


class FeatureExtractor(nn.Module):
    """Maps frames `[B, H, W, channels]` to features. `core` is the model that `perception` names.

    `values` are those settings, `build` is the user's callable if they name one, and `resized` is the run's
    `resize_images`.
    """

    independent_rows = True
    marl_role = NAME

    def __init__(self, values: Values, build: Callable[[], object] | None, resized: list[int] | None) -> None:
        super().__init__()
        self.settings = settings = Perception.check(values)
        core = (
            _built(build, settings.model)
            if build
            else open_model(settings.model, context().device, timm_head=False)
        )
        if not isinstance(core, nn.Module):
            raise ConfigError(
                f"perception: {settings.model} built a {type(core).__name__}, not a torch module."
            )
        self.core, self.takes_host_inputs = core, getattr(core, "takes_host_inputs", False)
        repo = settings.model if settings.kind == "hub" or os.path.isdir(settings.model) else ""
        self.form = input_format(core, repo, settings, resized)
        if repo:
            hub_origin(repo, "preprocessor_config.json").mark(self)
        self._is_from_hub = hasattr(core, "base_model_prefix")
        self.stops_early = bool(
            settings.layer and (layer := find_submodule(core, settings.layer)) is not None
        )
        if self.stops_early:
            core.get_submodule(layer or "").register_forward_hook(_stop)
        self._patch = settings.patch_size or self._declared_patch()
        accepted = inspect.signature(self._tower().forward).parameters if self._is_from_hub else {}
        self._keywords = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in accepted else {}
        if getattr(getattr(core, "config", None), "model_type", "") == "vit_mae":
            _show_all_patches(core)

    def forward(self, frames: Tensor, low: float, high: float, show: bool = False) -> Tensor:
        """The features of frames that run from `low` to `high`. With `show`, the pictures `[B, 3, H, W]`."""
        pictures = as_pictures(frames, low, high, self.form, self.settings.crop)
        if show:
            return pictures
        inputs = normalized(pictures, self.form)
        if (weight := next(self.core.parameters(), None)) is not None and weight.is_floating_point():
            inputs = inputs.to(weight.dtype)
        output = self._output(inputs)
        if output.ndim == 4 and self._is_channels_last():
            output = output.permute(0, 3, 1, 2)
        return pooled(output, pictures.shape[2:], self._patch, self.settings.pooling)

    def _output(self, inputs: Tensor) -> Tensor:
        layer = self.settings.layer
        try:
            if self._is_from_hub:
                output = self._tower()(pixel_values=inputs, **self._keywords)
            elif hasattr(self.core, "forward_features") and not layer:  # timm's name for all but the head
                output = self.core.forward_features(inputs)  # type: ignore[operator]
            else:
                output = self.core(inputs)
        except _Reached as reached:
            return chosen_output(reached.args[0], None)
        outputs = list(output) if isinstance(output, Mapping) else []
        if self.stops_early:
            raise ConfigError(f"perception.layer: the model never calls {layer!r}. Choose another submodule.")
        if layer and layer not in outputs:
            raise ConfigError(f"perception.layer: {no_such_part(self.core, layer, outputs)}")
        return chosen_output(output, layer)

    def _tower(self) -> nn.Module:
        """The part of a Hub model that reads images: without its head if no layer is named, or any text."""
        base = getattr(self.core, "base_model", self.core)
        for owner, name in ((self.core, "vision_model"), (base, "vision_model"), (base, "vision_tower")):
            if isinstance(tower := getattr(owner, name, None), nn.Module):
                return tower
        if getattr(self.core.config, "model_type", "") == "vision-encoder-decoder":
            return self.core.get_submodule("encoder")
        return base if hasattr(base, "config") and not self.settings.layer else self.core  # timm's has none

    def _declared_patch(self) -> int | None:
        if self.settings.layer not in (None, *MAP_OUTPUTS) and not self.stops_early:
            return None  # an output such as a detector's boxes is no grid, whatever its length
        owners = [*self.core.modules(), *([self._tower().config] if self._is_from_hub else [])]
        for size in (getattr(each, "patch_size", None) for each in owners):
            if isinstance(size := size[0] if isinstance(size, list | tuple) else size, int):
                return size
        return 1 if self._is_from_hub else None  # as in DETR, whose tokens are the cells of a CNN's map

    def _is_channels_last(self) -> bool:
        return getattr(getattr(self.core, "timm_model", self.core), "output_fmt", "") == "NHWC"


def find_submodule(model: nn.Module, name: str) -> str | None:
    """The shortest dotted name of a submodule that is `name` or ends with it. None if there is none."""
    names = [each for each in _submodules(model) if f".{each}".endswith(f".{name}")]
    depth = min((each.count(".") for each in names), default=0)
    if len(found := [each for each in names if each.count(".") == depth]) > 1:
        raise ConfigError(f"perception: {name!r} could be {found[0]} or {found[1]}. Give more of its name.")
    return next(iter(found), None)


def no_such_part(model: nn.Module, name: str, outputs: list[str]) -> str:
    """The message for a `name` that is none of the model's submodules or `outputs`."""
    if isinstance(model, SEALED):
        named = f"Its outputs are: {', '.join(outputs)}." if outputs else "Save one that ends there."
        return f"{name!r} cannot be reached inside a TorchScript, torch.export or ONNX file. {named}"
    names = _submodules(model)
    shown = ", ".join([*outputs, *sorted(names, key=lambda each: each.count("."))[:20]])
    return f"the model has no {name!r}.{nearest(name, [*names, *outputs])} Its parts include: {shown}."


def _submodules(model: nn.Module) -> list[str]:
    return [] if isinstance(model, SEALED) else [name for name, _ in model.named_modules() if name]
