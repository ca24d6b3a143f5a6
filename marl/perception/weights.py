"""Reads weights in the common checkpoint layouts without running code from the file, and hashes them."""

import argparse
import hashlib
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from marl.errors import WeightsError
from marl.perception import batches
from marl.perception.formats import archive_names, origins

StateDict = Mapping[str, torch.Tensor]
WRAPPER_PREFIXES = re.compile(r"^((module|_orig_mod|model)\.)")  # DataParallel, torch.compile, Lightning
# Plain data that training scripts save beside the weights: a best score, their arguments.
HARMLESS: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLefd"},
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")
        for function in (np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0])
        for core in ("core", "_core")  # NumPy 1 and 2
        if callable(function)
    ),
]


def load_weights(module: nn.Module, path: Path, trust_pickle: bool = False) -> None:
    """Loads every parameter and buffer of `module` from the file, or raises WeightsError."""
    state = fitting_state(module, path, trust_pickle, strict=False)  # a module's own hooks may convert it
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise WeightsError(f"{path} does not fit {type(module).__name__}. {str(error)[:1500]}") from None


def fitting_state(
    module: nn.Module, path: Path, trust_pickle: bool = False, strict: bool = True
) -> StateDict:
    """The state dict in the file that best matches `module`.

    With `strict`, a mismatch raises here, because `load_state_dict` would load part of it before failing.
    """
    wanted = module.state_dict()
    saved = _read(path, trust_pickle)
    candidates = [variant for found in _state_dicts(saved) for variant in _without_prefixes(found)]
    if not candidates:
        raise WeightsError(f"{path} holds no state dict: nothing in it maps names to tensors.")
    best = min(candidates, key=lambda candidate: len(wanted.keys() ^ set(candidate)))
    if strict and (misfits := _misfits(wanted, best)):
        raise WeightsError(f"{path} does not fit {type(module).__name__}: {', '.join(misfits[:5])}.")
    return best


def digest(module: nn.Module, fixed: bytes) -> str:
    """The SHA-256 of the module's state and its `fixed_digest`, whatever the key names or file format."""
    state = [value for name, value in module.state_dict().items() if "num_batches_tracked" not in name]
    return _digest(state, fixed if state else fixed + type(module).__name__.encode()).hex()


def fixed_digest(module: nn.Module, has_weights: bool) -> bytes:
    """A hash of what defines a module apart from its state dict. Pushing new weights does not change it."""
    found = b""
    for path in (file for origin in origins(module) for file in origin.files):
        with path.open("rb") as file:
            found += hashlib.file_digest(file, "sha256").digest()
    if found or has_weights:  # skip computed tensors, which may round differently on another machine
        return found
    held = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule) and (graph := getattr(part, "graph", None)):
            # A frozen module has no state dict; its weights are constants.
            held += [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
    return _digest(held, b"") if held else b""


def _digest(values: object, start: bytes) -> bytes:
    total = hashlib.sha256(start)
    for leaf in batches.leaves(values):
        if isinstance(leaf, torch.Tensor) and not (nn.parameter.is_lazy(leaf) or leaf.is_meta):
            plain = (leaf.dequantize() if leaf.is_quantized else leaf.detach().to_dense()).cpu()
            total.update(f"{plain.dtype} {list(plain.shape)}".encode())
            flat = torch.empty(plain.numel(), dtype=plain.dtype, device="cpu").copy_(plain.flatten())
            total.update(flat.view(torch.uint8).numpy().data)
    return total.digest()


def _misfits(wanted: StateDict, found: StateDict) -> list[str]:
    misfits = [f"{key} is missing" for key in wanted if key not in found and "num_batches_tracked" not in key]
    misfits += [f"{key} is unexpected" for key in found if key not in wanted]
    for key, tensor in found.items():
        if key in wanted and tensor.shape != wanted[key].shape:
            misfits.append(f"{key} has shape {list(tensor.shape)}, not {list(wanted[key].shape)}")
    return misfits


def _read(path: Path, trust_pickle: bool) -> object:
    if not path.is_file():
        raise WeightsError(f"There is no weights file at {path}.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise WeightsError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
    try:
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        if "constants.pkl" in archive_names(path):
            raise WeightsError(
                f"{path} is a TorchScript program, not a state dict. If you trust it, load it with "
                "marl.load_model(path)."
            )
        with torch.serialization.safe_globals(HARMLESS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=not trust_pickle)
    except WeightsError:
        raise
    except Exception as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and culprit:
            raise WeightsError(
                f"{path} holds a pickled Python object ({culprit[1]}), and opening it would run code from "
                "the file. Save model.state_dict() instead, or, if you trust the file, pass "
                "trust_pickle=True to marl.load_model."
            ) from None
        raise WeightsError(
            f"{path} is damaged, or is neither safetensors nor a torch checkpoint ({type(error).__name__})."
        ) from error


def _state_dicts(saved: object) -> Iterator[StateDict]:
    """Every mapping of names to tensors in a checkpoint, the conventional keys first."""
    if isinstance(saved, nn.Module):
        yield saved.state_dict()
    elif isinstance(saved, Mapping):
        tensors = {k: v for k, v in saved.items() if isinstance(k, str) and isinstance(v, torch.Tensor)}
        if tensors:
            yield tensors
        for key in sorted(saved, key=lambda key: key not in ("state_dict", "model", "model_state_dict")):
            yield from _state_dicts(saved[key])


def _without_prefixes(state: StateDict) -> Iterator[StateDict]:
    """Yields the state dict unchanged, then with one wrapper prefix (such as `module.`) removed at a time."""
    yield state
    if any(map(WRAPPER_PREFIXES.match, state)):
        yield from _without_prefixes({WRAPPER_PREFIXES.sub("", key): value for key, value in state.items()})
