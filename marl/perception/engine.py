"""Runs a torch module on NumPy arrays, optionally in half precision or compiled."""

import logging
import re
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from marl.devices.transfer import all_to_host, to_device
from marl.errors import ConfigError
from marl.perception import batches
from marl.perception.batches import Call
from marl.processes.events import cause_of

logger = logging.getLogger("marl")
# Relative to an output's largest value. CUDA's TF32 convolutions keep only 10 bits.
TOLERANCE, CUDA_TOLERANCE = 1e-4, 1e-2


class SpeedUps(NamedTuple):
    """The `half`, `compile` and `join_calls` arguments of `load_model`."""

    half: bool = False
    compile: bool = False
    join: bool | None = None  # None means: use the module's `independent_rows`


class Engine:
    """Calls a module with arrays. The first call checks that each speed-up leaves the outputs the same."""

    def __init__(self, name: str, module: nn.Module, device: str, wanted: SpeedUps) -> None:
        self._name, self._module, self._device = name, module, torch.device(device)
        if getattr(module, "takes_host_inputs", False):
            self._device = torch.device("cpu")
        self._precision: torch.dtype | None = None  # the dtype to cast float inputs to, if needed
        self._wanted, self.in_use = wanted, SpeedUps()
        self._tolerance = CUDA_TOLERANCE if device.startswith("cuda") or wanted.half else TOLERANCE
        self._compiled: Callable[..., object] | None = None
        self._lock, self._ready, self._channels_last = threading.Lock(), False, False

    def __call__(self, call: Call) -> object:
        if not self._ready:
            with self._lock:
                if not self._ready:
                    return self._first(call)
        return self._run(call, self.in_use)

    def _first(self, call: Call) -> object:
        self._lay_out(channels_last=True)
        outputs = plain = self._run(batches.copy(call), SpeedUps())
        for name in [name for name in ("half", "compile") if getattr(self._wanted, name)]:
            trial = self.in_use._replace(**{name: True})
            try:
                outputs = self._run(batches.copy(call), trial)
            except Exception as error:  # such as a machine with no compiler
                logger.warning("%s runs without %s=True. %s", self._name, name, cause_of(error))
                continue
            # Raise, and do not just turn it off: otherwise outputs would depend on each process's first
            # frame.
            if not batches.agree(outputs, plain, self._tolerance):
                raise ConfigError(
                    f"With {name}=True, the outputs of {self._name} are off by more than {self._tolerance:g} "
                    f"of their largest value. Remove {name}=True from marl.load_model."
                )
            self.in_use = trial
        self._ready = True
        return outputs

    def _lay_out(self, channels_last: bool) -> None:
        """Sets the memory format of 4-D weights directly, as `Module.to` fails if there are 5-D ones too."""
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for weight in self._module.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.clone(memory_format=layout)
                self._channels_last = channels_last

    def _run(self, call: Call, using: SpeedUps) -> object:
        outputs = self.forward(call, using)
        fetched = iter(
            all_to_host([leaf for leaf in batches.leaves(outputs) if isinstance(leaf, torch.Tensor)])
        )
        return batches.map_leaves(
            lambda leaf: _to_numpy(next(fetched), using.half) if torch.is_tensor(leaf) else leaf, outputs
        )

    def forward(self, call: Call, using: SpeedUps) -> object:
        """The module's outputs, as tensors on its device."""
        module: Callable[..., object] = self._module
        if using.compile:
            if self._compiled is None:
                self._compiled = torch.compile(module)
            module = self._compiled
        channels_last = self._channels_last
        keep_input = channels_last and self._device.type == "cpu"  # for a second try
        given = batches.copy(call) if keep_input else call
        inputs, named_inputs = batches.map_leaves(self._to_tensor, given)
        precision = torch.autocast(self._device.type, torch.float16) if using.half else nullcontext()
        try:
            with torch.inference_mode(), precision:
                return module(*inputs, **named_inputs)
        except RuntimeError as error:
            precisions = {each.dtype for each in self._module.parameters() if each.is_floating_point()}
            if channels_last and any(word in str(error) for word in ("view size", "contiguous")):
                self._lay_out(channels_last=False)  # `x.view(len(x), -1)` needs the contiguous layout
            elif not self._precision and len(precisions) == 1 and re.search("Half|BFloat16", str(error)):
                self._precision = precisions.pop()
            else:
                raise
            return self.forward(call, using)

    def _to_tensor(self, value: object) -> object:
        if isinstance(value, np.ndarray):
            # torch refuses negative strides (`frame[..., ::-1]`), and warns of read-only memory.
            if not value.flags.writeable or min(value.strides, default=0) < 0:
                value = value.copy()
            value = torch.from_numpy(value)
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype == torch.float64:
            value = value.float()
        value = to_device(value, self._device)
        return value.to(self._precision) if self._precision and value.is_floating_point() else value


def _to_numpy(value: torch.Tensor, widen: bool) -> np.ndarray:
    if value.dtype == torch.bfloat16 or (widen and value.dtype == torch.float16):
        value = value.float()
    return value.contiguous().numpy()
