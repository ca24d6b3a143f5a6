"""Running a module on arrays, with whichever speed-ups leave its answers as they were."""

import logging
import threading
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from marl.perception import batches
from marl.perception.batches import Call
from marl.processes.events import cause_of

logger = logging.getLogger("marl")
TOLERANCE, CUDA_TOLERANCE = 1e-4, 1e-2  # of an output's largest value; CUDA's convolutions round to 10 bits


class SpeedUps(NamedTuple):
    half: bool = False
    compile: bool = False
    join: bool = True


class Engine:
    def __init__(self, name: str, module: nn.Module, device: str, wanted: SpeedUps) -> None:
        self._name, self._module, self._device = name, module, torch.device(device)
        self._wanted, self.in_use = wanted, SpeedUps()
        self.tolerance = CUDA_TOLERANCE if device.startswith("cuda") or wanted.half else TOLERANCE
        self._compiled: Any = None
        self._lock, self._ready, self._channels_last = threading.Lock(), False, False

    def __call__(self, call: Call) -> Any:
        with nullcontext() if self._ready else self._lock:
            if not self._ready:
                return self._first(call)
        return self._run(call, self.in_use)

    def _first(self, call: Call) -> Any:
        self._lay_out(channels_last=True)
        plain = self._run(batches.copy(call), SpeedUps())
        for name in [name for name in ("half", "compile") if getattr(self._wanted, name)]:
            trial, problem = self.in_use._replace(**{name: True}), ""
            try:
                if not batches.agree(self._run(batches.copy(call), trial), plain, self.tolerance):
                    problem = f"Its outputs were off by more than {self.tolerance:g} of their largest value."
            except Exception as error:
                problem = cause_of(error)
            if problem:
                logger.warning("%s runs without %s=True. %s", self._name, name, problem)
            else:
                self.in_use = trial
        self._ready = True
        return plain

    def _lay_out(self, channels_last: bool) -> None:
        """Not by `Module.to`, which refuses a module that also has weights of five axes."""
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for weight in self._module.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.clone(memory_format=layout)
                self._channels_last = channels_last

    def _run(self, call: Call, using: SpeedUps) -> Any:
        return batches.map_leaves(lambda leaf: _to_numpy(leaf, using.half), self.forward(call, using))

    def forward(self, call: Call, using: SpeedUps) -> Any:
        if using.compile and self._compiled is None:
            self._compiled = torch.compile(self._module)
        channels_last = self._channels_last
        given = (
            batches.copy(call) if channels_last and self._device.type == "cpu" else call
        )  # for a second try
        inputs, named_inputs = batches.map_leaves(self._to_tensor, given)
        precision = torch.autocast(self._device.type, torch.float16) if using.half else nullcontext()
        try:
            with torch.inference_mode(), precision:
                return (self._compiled if using.compile else self._module)(*inputs, **named_inputs)
        except RuntimeError as error:
            if not (channels_last and any(word in str(error) for word in ("view size", "contiguous"))):
                raise
            self._lay_out(channels_last=False)  # `x.view(len(x), -1)` needs the usual layout
            return self.forward(call, using)

    def _to_tensor(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            # torch refuses negative strides (`frame[..., ::-1]`), and warns of read-only memory.
            if not value.flags.writeable or min(value.strides, default=0) < 0:
                value = value.copy()
            value = torch.from_numpy(value)
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype == torch.float64:
            value = value.float()
        if self._device.type == "cuda" and value.is_cpu:
            # torch keeps pinned blocks for reuse, each until its copy has ended.
            staged = torch.empty_like(value, pin_memory=True).copy_(value)
            return staged.to(self._device, non_blocking=True)
        return value.to(self._device)


def _to_numpy(value: Any, widen: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16 or (widen and value.dtype == torch.float16):
        value = value.float()
    return value.contiguous().cpu().numpy()
