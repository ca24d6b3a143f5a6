"""A vision model that all the envs of a process share."""

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from marl.devices.context import context
from marl.errors import PlacementError, WeightsError
from marl.perception.identity import factory_key
from marl.perception.weights import load_weights

_lock = threading.RLock()
_models: dict[Hashable, "Model"] = {}


class Model:
    """Call it with a batch as arrays; the module's outputs come back as NumPy, in the same structure."""

    def __init__(self, module: nn.Module, device: str) -> None:
        self.device = device
        self.module = module.to(device).eval()
        for parameter in module.parameters():
            parameter.requires_grad_(False)

    def __call__(self, *inputs: Any, **named_inputs: Any) -> Any:
        return _map(_to_numpy, self._forward(*inputs, **named_inputs))

    def _forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        with torch.inference_mode():
            return self.module(*_map(self._to_tensor, inputs), **_map(self._to_tensor, named_inputs))

    def _to_tensor(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            # torch refuses negative strides (`frame[..., ::-1]`), and warns of read-only memory.
            if not value.flags.writeable or min(value.strides, default=0) < 0:
                value = value.copy()
            value = torch.from_numpy(value)
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self.device, torch.float32 if value.dtype == torch.float64 else value.dtype)


def load_model(
    factory: Callable[[], nn.Module],
    weights: str | os.PathLike[str] | None = None,
    *,
    trust_pickle: bool = False,
) -> Model:
    """The module that `factory` builds, in inference mode, on `marl.context().device`.

    It is built once per process, however many envs ask. `weights` is a safetensors file or a torch state
    dict. `trust_pickle` also opens files that hold pickled classes, which runs code from them.
    """
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(
            f"load_model wants a class or function that builds the module, not a {type(factory).__name__}: "
            "write load_model(Net) or load_model(lambda: Net(14)), so that envs can share one copy."
        )
    device = context().device
    path = None if weights is None else Path(weights).expanduser().resolve()
    # The time tells a retrained file from the one loaded earlier in a long-lived process.
    key = (factory_key(factory), path, path and path.exists() and path.stat().st_mtime_ns, device)
    with _lock:
        if key not in _models:
            if device.startswith("cuda") and not torch.cuda.is_available():
                raise PlacementError(
                    f"This process has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA "
                    "build of torch, or set CUDA_VISIBLE_DEVICES='' to stay on the CPU."
                )
            module = factory()
            if not isinstance(module, nn.Module):
                raise WeightsError(f"The factory returned a {type(module).__name__}, not a torch module.")
            if path is not None:
                load_weights(module, path, trust_pickle)
            _models[key] = Model(module, device)
        return _models[key]


def loaded_models() -> list[Model]:
    return list(_models.values())


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return function(value)


def _to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
