"""`load_model`, and the per-run cache that lets all the envs of a process share one copy of each model."""

import hashlib
import os
import pickle
import threading
import zlib
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import nn

from marl.devices.context import Context, context
from marl.errors import WeightsError
from marl.perception import callers
from marl.perception.batches import Call
from marl.perception.engine import SpeedUps
from marl.perception.factories import Factory, factory_key, key_text
from marl.perception.formats import HUB, open_model
from marl.perception.model import Identity, LocalModel, Model
from marl.perception.served import Recipe, ServedModel

RunKey = Path | None  # a run's log folder, or None outside a run


class Use(NamedTuple):
    """A model that a run's envs use, as a runner reports it."""

    identity: Identity
    request: str  # see Model.request
    in_training: bool  # False if only evaluation envs use it


class Uses(NamedTuple):
    """The models that one runner uses, and the checksums (`push_marks`) of the weights pushed to it."""

    models: list[Use]
    pushed: dict[str, int]


@dataclass
class _Run:
    """One run's model cache. A later run in the same process reloads the files."""

    pin_factories: bool = True
    loaded: dict[Hashable, Model] = field(default_factory=dict)
    used: dict[Model, bool] = field(default_factory=dict)  # model -> whether a training env uses it
    lent: dict[str, Model] = field(default_factory=dict)  # models serving env processes, by recipe key
    pushed: dict[str, bytes] = field(default_factory=dict)  # by model name
    marks: dict[str, int] = field(default_factory=dict)  # checksums of `pushed`


@dataclass(frozen=True)
class _Whole:
    """The factory for a self-contained model file or Hub repo."""

    source: str

    def __call__(self) -> nn.Module:
        return open_model(self.source, context().device)


_lock = threading.RLock()
_runs: dict[RunKey, _Run] = defaultdict(_Run)
_factories: dict[str, Factory] = {}  # factories received from env processes, by recipe key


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
    """Loads a vision model for inference on `marl.context().device`, once per process however many envs ask.

    Args:
        factory: A class or function that builds the torch module. Or the path of a TorchScript,
            `torch.export` or ONNX file, or `hf:OWNER/NAME` for a model on the Hugging Face Hub.
        weights: A safetensors file or a saved state dict to load into the module.
        trust_pickle: Also accept a weights file with pickled classes. Loading it runs code from the file.
        check_finite: Drop the env's episode if the model outputs a NaN or an infinity.
        join_calls: Declares that no row of a batch affects another, so that several envs' calls can run as
            one batch. Defaults to the module's `independent_rows` attribute, or else False.
        half: Run in half precision on CUDA.
        compile: Run through `torch.compile`.

    Returns:
        A callable that takes batched arrays, and returns the module's outputs as NumPy arrays. Its first call
            raises ConfigError if `half` or `compile` changes the outputs.

    Raises:
        WeightsError: The file is missing or unreadable, or does not fit the module.
    """
    if isinstance(factory, str | os.PathLike):
        source = os.fspath(factory)
        factory = _Whole(source if source.startswith(HUB) else str(Path(source).expanduser().absolute()))
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(
            f"load_model wants a class or function that builds the module, not a {type(factory).__name__}: "
            "write load_model(Net) or load_model(lambda: Net(14)), so that envs can share one copy."
        )
    here, wanted = context(), SpeedUps(half, compile, join_calls)
    # Do not resolve symlinks: a link that is repointed to another file is still the same request.
    path = None if weights is None else Path(weights).expanduser().absolute()
    request = factory_key(factory), path
    # Within a run, ignore changes to the files, so that a restarted env gets the same model as the rest.
    files = [path, Path(factory.source) if isinstance(factory, _Whole) else None]
    key = request, here.device, wanted, *(_version(each) for each in files if each and not here.log_dir)
    with _lock:
        run = _runs[here.log_dir]
        if (model := run.loaded.get(key)) is None:
            pinned = run.pin_factories or any(files)
            if callers.model_server:
                model = ServedModel(callers.model_server, factory, path, trust_pickle, wanted, pinned)
            else:
                model = LocalModel(factory, path, trust_pickle, here.device, wanted, pinned)
            model.request = hashlib.sha256(key_text(request).encode()).hexdigest() if pinned else ""
            model.on_call, run.loaded[key] = _note_use, model  # it may be used in a later run
        model.check_finite &= check_finite
        _note_use(model, here)
        return model


def _version(path: Path) -> Hashable:
    """A fingerprint of a file or folder, so that a long-lived process notices when it has been replaced."""
    with suppress(OSError):
        stats = [each.stat() for each in (sorted(path.iterdir()) if path.is_dir() else [path])]
        return tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in stats)
    return None


def _note_use(model: Model, here: Context) -> None:
    """Records that the run uses `model`, and loads any weights that were pushed for it earlier."""
    run = _runs[here.log_dir]
    if model not in run.used or not (run.used[model] or here.evaluation):
        with _lock:
            if model not in run.used and model.name in run.pushed:
                model.offer(run.pushed[model.name], take=True)
            run.used[model] = run.used.get(model, False) or not here.evaluation


def uses(run: RunKey) -> Uses:
    """The models that this process's envs use, leaving out those whose weights the run does not pin."""
    used = _runs[run].used.copy()  # an env's thread may be loading another
    models = [
        Use(model.identity, model.request, in_training)
        for model, in_training in used.items()
        if model.request
    ]
    return Uses(models, dict(_runs[run].marks))


def push_marks(weights: Mapping[str, bytes]) -> dict[str, int]:
    """A checksum of each pushed weights file, by model name."""
    return {name: zlib.crc32(content) for name, content in weights.items()}


def loaded_models(run: RunKey) -> list[LocalModel]:
    """The run's models that are loaded in this process, not on a model server."""
    return [model for model in _runs[run].used.copy() if isinstance(model, LocalModel)]


def load_for_process(recipe: Recipe) -> tuple[Identity, str]:
    """Loads a model on behalf of an env that runs in its own process. Returns its identity and device."""
    with _lock:
        if recipe.key not in _factories:  # each copy of a lambda would count as another model
            _factories[recipe.key] = pickle.loads(recipe.factory)
        half, compile, join = recipe.wanted
        factory, pickled = _factories[recipe.key], recipe.trust_pickle
        model = load_model(
            factory, recipe.weights, trust_pickle=pickled, join_calls=join, half=half, compile=compile
        )
        _runs[context().log_dir].lent[recipe.key] = model
    return model.identity, model.device


def infer_for_process(key: str, call: Call) -> object:
    """Runs a call from an env's own process. That process checks the outputs for NaNs."""
    return _runs[context().log_dir].lent[key].answer(call)


def model_for(run: RunKey, weights: bytes, wanted: str | None) -> str:
    """The name of the one loaded model that these weights fit. `wanted` must be part of that name."""
    used = list(_runs[run].used)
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
        missing = f"No model is named {wanted!r}." if wanted else "No model is loaded."
        raise WeightsError(" ".join(problems) or f"{missing} {loaded}")
    (name,) = fitting
    if sum(model.name == name for model in used) > 1:
        raise WeightsError(f"Several models are named {name}. Give their weights files different names.")
    return name


def push(run: RunKey, weights: Mapping[str, bytes]) -> None:
    """Loads new weights, by model name, into the run's models, including those that are loaded later."""
    with _lock:
        own = _runs[run]
        for model in own.used:
            if weights.get(model.name) not in (None, own.pushed.get(model.name)):
                model.offer(weights[model.name], take=True)
        own.pushed.update(weights)
        own.marks.update(push_marks(weights))


def begin_run(run: RunKey, pin_factories: bool) -> None:
    """Records the run's `pin_factories` setting."""
    _runs[run].pin_factories = pin_factories


def end_run(run: RunKey) -> None:
    """Drops a run's models, and any models loaded outside the run that received its pushed weights."""
    with _lock:
        ended, outside = _runs.pop(run, _Run()), _runs[None]
        outside.loaded = {
            key: model
            for key, model in outside.loaded.items()
            if not (model in ended.used and model.name in ended.pushed)
        }
