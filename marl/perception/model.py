"""The model that `load_model` returns: a callable that takes arrays and returns NumPy arrays."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from marl.devices.context import Context, current
from marl.devices.cuda import as_current
from marl.devices.transfer import to_device
from marl.errors import BadSample, PlacementError, WeightsError
from marl.perception import batches, callers
from marl.perception.batcher import DynamicBatcher
from marl.perception.batches import Call, Nested
from marl.perception.clock import in_models
from marl.perception.engine import Engine, SpeedUps
from marl.perception.factories import Factory
from marl.perception.formats import origins
from marl.perception.torchscript import with_constants_on
from marl.perception.weights import digest, fitting_state, fixed_digest, load_weights
from marl.processes import events
from marl.processes.locks import ReadWriteLock
from marl.processes.process_state import own_generators


class Identity(NamedTuple):
    """Identifies a model and its weights."""

    name: str  # its class name and the name of its weights file
    source: str  # its file, folder or repo; empty if it comes from a factory alone
    revision: str  # a Hub repo's commit
    sha256: str  # of its current weights


class Model(ABC):
    """A loaded model. Call it with batched arrays; it returns the module's outputs as NumPy arrays."""

    device: str
    identity: Identity
    check_finite = True
    request = ""  # a hash of the `load_model` arguments, equal across processes; empty if not pinned
    on_call: Callable[["Model", Context], None] | None = None  # runs on each call from an env

    @property
    def name(self) -> str:
        """The model's class name, and the name of its weights file."""
        return self.identity.name

    def __call__(self, *inputs: object, **named_inputs: object) -> Nested:
        call, here = (inputs, named_inputs), current.get()
        if here and self.on_call:
            self.on_call(self, here)
        outputs = self.answer(call)
        if self.check_finite and here:  # an env could turn a NaN into plausible nonsense
            arrays = (leaf for leaf in batches.leaves(outputs) if isinstance(leaf, np.ndarray))
            for output in arrays:
                if output.dtype.kind == "f" and not np.isfinite(output).all():
                    given = [leaf for leaf in batches.leaves(call) if type(leaf) is np.ndarray]
                    raise BadSample(
                        f"The output of {self.name} holds a NaN or an infinity.\nIf it is meant to, pass "
                        "check_finite=False to marl.load_model.",
                        {"output": output, **{f"input{i}": array.copy() for i, array in enumerate(given)}},
                    )
        return outputs

    def answer(self, call: Call) -> object:
        """Runs one call, possibly batched with other threads' calls, without checking for NaNs."""
        with in_models:
            return self.infer(call)

    @abstractmethod
    def infer(self, call: Call) -> object:
        """Runs one call by itself, without checking for NaNs."""

    @abstractmethod
    def offer(self, weights: bytes, take: bool) -> None:
        """Raises WeightsError unless a weights file's bytes fit the model. With `take`, loads them."""


def core_of(module: nn.Module) -> nn.Module:
    """The module that weights files are for: this one, or the model inside marl's own FeatureExtractor."""
    return module.get_submodule("core") if hasattr(module, "marl_role") else module


def build(factory: Factory, weights: Path | None, trust_pickle: bool, device: str, seeded: bool) -> nn.Module:
    """Builds the module and loads its weights. `seeded` makes random initial weights equal everywhere."""
    with as_current(device), own_generators([0], torch.device(device)) if seeded else nullcontext():
        module = factory()
    if not isinstance(module, nn.Module):
        raise WeightsError(f"The factory returned a {type(module).__name__}, not a torch module.")
    if weights is not None:
        load_weights(core_of(module), weights, trust_pickle)
    return module


class LocalModel(Model):
    """A model in this process. With independent rows, it batches calls, and splits any too large to fit."""

    def __init__(
        self,
        factory: Factory,
        weights: Path | None,
        trust_pickle: bool,
        device: str,
        wanted: SpeedUps,
        seeded: bool = True,
    ) -> None:
        if device.startswith("cuda") and not torch.cuda.is_available():
            raise PlacementError(
                f"This process has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA "
                "build of torch, or set CUDA_VISIBLE_DEVICES='' to stay on the CPU."
            )
        module = build(factory, weights, trust_pickle, device, seeded)
        self._fixed = fixed_digest(module, has_weights=weights is not None)
        source, _, revision = next(iter(origins(core_of(module))), ("", [], ""))
        label = getattr(module, "marl_role", weights and weights.resolve().name)
        name = type(core_of(module)).__name__ + (f"({label})" if label else "")
        self.identity = Identity(name, str(weights or source), revision, digest(module, self._fixed))
        module = module if device == "cpu" else with_constants_on(device, module)
        self.device, self.module = device, module.to(device).eval()
        for parameter in module.parameters():
            parameter.requires_grad_(False)
        declared = getattr(module, "independent_rows", False)
        self.independent_rows = bool(declared if wanted.join is None else wanted.join)
        self._most_rows: int | None = None  # the batch size limit, set after running out of memory
        self._weights_lock = ReadWriteLock()  # envs may step during a push, and must not see a mix
        # Half precision is no faster on a CPU.
        wanted = wanted._replace(half=wanted.half and device.startswith("cuda"))
        self.engine = Engine(self.name, self.module, device, wanted)
        self._batcher = DynamicBatcher(self.name, super().answer)

    def answer(self, call: Call) -> object:
        if self.independent_rows and (caller := callers.current.get()) and caller in callers.active:
            return self._batcher.submit(caller, call)
        return super().answer(call)

    def infer(self, call: Call) -> object:
        while True:
            most = self._most_rows
            try:
                with self._weights_lock.reading(), as_current(self.device):
                    if most and (size := batches.batch_size(call) or 0) > most:
                        return self._in_pieces(call, size, most)
                    return self.engine(call)
            except RuntimeError as error:
                size = min(batches.batch_size(call) or 1, self._most_rows or 2**62)
                out_of_memory = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
                if size < 2 or not out_of_memory:
                    raise
                if not self.independent_rows:
                    error.add_note(
                        f"If no row of a batch affects another in {self.name}, pass join_calls=True to "
                        "marl.load_model, and it will run in smaller batches."
                    )
                    raise
            # This is outside the `except` block, whose traceback keeps the tensors alive.
            self._most_rows = (size + 1) // 2
            torch.cuda.empty_cache()
            message = f"{self.name} ran out of GPU memory on {size} rows; it now takes {self._most_rows}."
            events.report("out_of_memory", message)

    def offer(self, weights: bytes, take: bool) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(weights)
            file.flush()
            try:
                state = fitting_state(core_of(self.module), Path(file.name))
            except WeightsError as error:
                raise WeightsError(str(error).replace(file.name, "The file")) from None
            if not all(tensor.isfinite().all() for tensor in state.values() if tensor.is_floating_point()):
                raise WeightsError("The file holds a NaN or an infinity.")
            if take:
                with self._weights_lock.writing():
                    core_of(self.module).load_state_dict(state)
                self.identity = self.identity._replace(sha256=digest(self.module, self._fixed))

    def set_parameters(self, values: Mapping[str, np.ndarray]) -> None:
        """Overwrites some parameters with fine-tuned values. Its identity stays that of the first weights."""
        with self._weights_lock.writing(), torch.no_grad():
            for name, value in values.items():
                parameter = core_of(self.module).get_parameter(name)
                parameter.copy_(to_device(torch.tensor(value), parameter.device))

    def _in_pieces(self, call: Call, size: int, most: int) -> object:
        pieces = [self.engine(batches.rows(call, start, start + most)) for start in range(0, size, most)]
        if batches.batch_size(pieces[0]) != most:
            self._most_rows = None
            raise MemoryError(
                f"{self.name} ran out of GPU memory, and cannot run in smaller batches: not all of its "
                "outputs have a row for each input."
            )
        return batches.join(pieces)
