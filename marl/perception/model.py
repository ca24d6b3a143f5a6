"""A vision model behind a call that takes arrays and returns NumPy."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from marl.devices.context import current
from marl.errors import BadSample, PlacementError, WeightsError
from marl.perception import batches, crew
from marl.perception.batches import Call
from marl.perception.clock import in_models
from marl.perception.engine import Engine, SpeedUps
from marl.perception.joining import Joiner
from marl.perception.meeting import Meeting
from marl.perception.weights import fitting_state, load_weights
from marl.processes import events


class Model(ABC):
    """Call it with a batch as arrays; the module's outputs come back as NumPy, in the same structure."""

    device: str
    name: str  # its class, and the name of its weights file
    check_finite = True
    in_use = False  # by this run, and not only by an earlier one in this process

    def __call__(self, *inputs: Any, **named_inputs: Any) -> Any:
        outputs = self._answer((inputs, named_inputs))
        if self.check_finite and current.get() is not None:  # an env could turn a NaN into plausible nonsense
            for output in batches.leaves(outputs):
                if (
                    isinstance(output, np.ndarray)
                    and output.dtype.kind == "f"
                    and not np.isfinite(output).all()
                ):
                    given = [
                        leaf for leaf in batches.leaves([inputs, named_inputs]) if type(leaf) is np.ndarray
                    ]
                    raise BadSample(
                        f"The output of {self.name} holds a NaN or an infinity.\nIf it is meant to, pass "
                        "check_finite=False to marl.load_model.",
                        {"output": output, **{f"input{i}": array.copy() for i, array in enumerate(given)}},
                    )
        return outputs

    def _answer(self, call: Call) -> Any:
        return self._timed(call)

    def _timed(self, call: Call) -> Any:
        with in_models:
            return self.infer(call)

    @abstractmethod
    def infer(self, call: Call) -> Any: ...

    @abstractmethod
    def offer(self, weights: bytes, take: bool) -> None:
        """Raises WeightsError, and changes nothing, unless the content of this weights file fits."""


class LocalModel(Model):
    def __init__(
        self,
        factory: Callable[[], nn.Module],
        weights: Path | None,
        trust_pickle: bool,
        device: str,
        wanted: SpeedUps,
    ) -> None:
        if device.startswith("cuda") and not torch.cuda.is_available():
            raise PlacementError(
                f"This process has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA "
                "build of torch, or set CUDA_VISIBLE_DEVICES='' to stay on the CPU."
            )
        module = factory()
        if not isinstance(module, nn.Module):
            raise WeightsError(f"The factory returned a {type(module).__name__}, not a torch module.")
        if weights is not None:
            load_weights(module, weights, trust_pickle)
        self.name = type(module).__name__ + (f"({weights.name})" if weights else "")
        self.device, self.module = device, module.to(device).eval()
        for parameter in module.parameters():
            parameter.requires_grad_(False)
        self._most_rows: int | None = None  # once a batch has run out of memory
        # Half precision is no faster on a CPU.
        wanted = wanted._replace(half=wanted.half and device.startswith("cuda"))
        self.engine = Engine(self.name, self.module, device, wanted)
        self._meeting = Meeting(
            self._timed, Joiner(self.name, self._timed, self.engine.tolerance, wanted.join)
        )

    def _answer(self, call: Call) -> Any:
        member = crew.current.get()
        return self._meeting.attend(member, call) if member and member in crew.members else self._timed(call)

    def infer(self, call: Call) -> Any:
        while True:
            size = self._most_rows and batches.batch_size(call)
            try:
                if not size or size <= (most := self._most_rows or size):
                    return self.engine(call)
                return self._in_pieces(call, size, most)
            except RuntimeError as error:
                size = min(batches.batch_size(call) or 1, self._most_rows or 2**62)
                if size < 2 or not (
                    isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
                ):
                    raise
            # Outside the handler, whose traceback still holds the tensors.
            self._most_rows = (size + 1) // 2
            torch.cuda.empty_cache()
            message = f"{self.name} ran out of GPU memory on {size} rows; it now takes {self._most_rows}."
            events.report("out_of_memory", message)

    def offer(self, weights: bytes, take: bool) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(weights)
            file.flush()
            try:
                state = fitting_state(self.module, Path(file.name))
            except WeightsError as error:
                raise WeightsError(str(error).replace(file.name, "The file")) from None
            if not all(tensor.isfinite().all() for tensor in state.values() if tensor.is_floating_point()):
                raise WeightsError("The file holds a NaN or an infinity.")
            if take:
                self.module.load_state_dict(state)

    def _in_pieces(self, call: Call, size: int, most: int) -> Any:
        pieces = [self.engine(batches.rows(call, start, start + most)) for start in range(0, size, most)]
        if batches.batch_size(pieces[0]) != most:
            self._most_rows = None
            raise MemoryError(
                f"{self.name} ran out of GPU memory, and cannot run in smaller batches: not all of its "
                "outputs have a row for each input."
            )
        return batches.join(pieces)
