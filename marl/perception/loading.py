"""The models of this process: one of each, however many envs ask."""

import os
import pickle
import threading
from collections.abc import Hashable, Mapping
from functools import partial
from pathlib import Path

from torch import nn

from marl.devices.context import context, current
from marl.errors import WeightsError
from marl.perception import callers
from marl.perception.batches import Call
from marl.perception.engine import SpeedUps
from marl.perception.factories import Factory, factory_key
from marl.perception.formats import HUB, open_model
from marl.perception.model import LocalModel, Model
from marl.perception.served import Recipe, ServedModel

_lock = threading.RLock()
_models: dict[Hashable, Model] = {}
_pushed: dict[str, bytes] = {}  # by model name
_first_seen: dict[Path, int] = {}
_factories: dict[str, Factory] = {}  # of envs' own processes, by their recipes' keys
_lent: dict[str, Model] = {}  # likewise


def load_model(
    factory: Factory | str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    *,
    trust_pickle: bool = False,
    check_finite: bool = True,
    join_calls: bool | None = None,
    half: bool = False,
    compile: bool = False,
) -> Model:
    """The module that `factory` builds, in inference mode, on `marl.context().device`.

    In place of a factory: a TorchScript, `torch.export` or ONNX file, or `hf:OWNER/NAME` for the Hub.

    It is built once per process, however many envs ask. `weights` is a safetensors file or a torch state
    dict. `trust_pickle` also opens files that hold pickled classes, which runs code from them. With
    `check_finite`, a NaN or an infinity in its output costs the env its episode. `half` runs it in half
    precision on CUDA, and `compile` through `torch.compile`; each is refused if it changes the first call's
    outputs. `join_calls` says that no row of a batch affects another, so that several envs' calls may run as
    one. Left out, it is the module's `independent_rows`, or false.
    """
    if isinstance(factory, str | os.PathLike):
        source, written = os.fspath(factory), None
        if not source.startswith(HUB):
            source, written = str(file := Path(source).expanduser().resolve()), _written(file)
        factory = partial(_open, source, written)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(
            f"load_model wants a class or function that builds the module, not a {type(factory).__name__}: "
            "write load_model(Net) or load_model(lambda: Net(14)), so that envs can share one copy."
        )
    device = context().device
    path = None if weights is None else Path(weights).expanduser().resolve()
    wanted = SpeedUps(half, compile, join_calls)
    key = (factory_key(factory), path, path and _written(path), device, wanted)
    with _lock:
        if key not in _models and callers.model_server:
            _models[key] = ServedModel(callers.model_server, factory, path, trust_pickle, wanted)
        elif key not in _models:
            _models[key] = LocalModel(factory, path, trust_pickle, device, wanted)
        model = _models[key]
        if not model.in_use and model.name in _pushed:
            model.offer(_pushed[model.name], take=True)
        model.check_finite &= check_finite
        model.in_use = True
        return model


def _open(source: str, written: object) -> nn.Module:
    """Opens a whole model. `written` only tells one version of a file from another."""
    return open_model(source, context().device)


def _written(path: Path) -> int:
    """A file's time, which tells a retrained file from the one loaded earlier in a long-lived process.

    Within a run it does not change, since an env that restarts must see as the others do.
    """
    written = path.stat().st_mtime_ns if path.exists() else 0
    if current.get() is not None and context().log_dir is not None:
        written = _first_seen[path] = _first_seen.get(path) or written
    return written


def loaded_models() -> list[LocalModel]:
    """The models that this process holds itself."""
    return [model for model in _models.values() if isinstance(model, LocalModel)]


def load_for_process(recipe: Recipe) -> tuple[str, str]:
    """Loads a model that an env's own process asks for. Returns its name and its device."""
    with _lock:
        if recipe.key not in _factories:  # each copy of a lambda would count as another model
            _factories[recipe.key] = pickle.loads(recipe.factory)
        half, compile, join = recipe.wanted
        options = {"trust_pickle": recipe.trust_pickle, "join_calls": join, "half": half, "compile": compile}
        model = _lent[recipe.key] = load_model(_factories[recipe.key], recipe.weights, **options)
    return model.name, model.device


def infer_for_process(key: str, call: Call) -> object:
    """The outputs for such a process, which checks them itself."""
    return _lent[key].answer(call)


def model_for(weights: bytes, wanted: str | None) -> str:
    """The name of the one model that the content of this weights file fits."""
    used = [model for model in _models.values() if model.in_use]
    names, fitting, problems = sorted({model.name for model in used}), set(), []
    for model in [model for model in used if (wanted or "") in model.name]:
        try:
            model.offer(weights, take=False)
            fitting.add(model.name)
        except WeightsError as error:
            problems.append(str(error))
    if len(fitting) > 1:
        raise WeightsError(f"The weights fit several models. Name one: {', '.join(sorted(fitting))}.")
    if not fitting:
        loaded = f"The envs have loaded: {', '.join(names) or 'none'}."
        missing = f"No model is named {wanted!r}." if wanted else "No model is there."
        raise WeightsError(" ".join(problems) or f"{missing} {loaded}")
    (name,) = fitting
    if sum(model.name == name for model in used) > 1:
        raise WeightsError(f"Several models are named {name}. Give their weights files different names.")
    return name


def push(weights: Mapping[str, bytes]) -> None:
    """Loads new weights, by model name. They also hold for models that are loaded later."""
    with _lock:
        for model in _models.values():
            if model.in_use and weights.get(model.name) not in (None, _pushed.get(model.name)):
                model.offer(weights[model.name], take=True)
        _pushed.update(weights)


def end_run() -> None:
    """Forgets pushed weights, so that the next run in this process starts from the files again."""
    with _lock:
        for key in [key for key, model in _models.items() if model.name in _pushed]:
            del _models[key]
        for model in _models.values():
            model.in_use = False
        _pushed.clear()
        _lent.clear()
        _first_seen.clear()
