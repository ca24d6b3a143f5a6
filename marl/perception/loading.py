"""The models of this process: one of each for a run, however many envs ask."""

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
    """A model that a run's envs see through, as a runner reports it."""

    identity: Identity
    request: str  # see Model
    in_training: bool  # and not only in evaluation


class Uses(NamedTuple):
    """All of one runner's, and the `push_marks` of the weights that it has been given."""

    models: list[Use]
    pushed: dict[str, int]


@dataclass
class _Run:
    """One run's models. A later run in this process reads their files again."""

    pin_factories: bool = True
    loaded: dict[Hashable, Model] = field(default_factory=dict)
    used: dict[Model, bool] = field(default_factory=dict)  # each with its `in_training`
    lent: dict[str, Model] = field(default_factory=dict)  # to envs' own processes, by their recipes' keys
    pushed: dict[str, bytes] = field(default_factory=dict)  # by model name
    marks: dict[str, int] = field(default_factory=dict)  # of those


@dataclass(frozen=True)
class _Whole:
    """The factory of a model that comes whole."""

    source: str

    def __call__(self) -> nn.Module:
        return open_model(self.source, context().device)


_lock = threading.RLock()
_runs: dict[RunKey, _Run] = defaultdict(_Run)
_factories: dict[str, Factory] = {}  # of envs' own processes, by their recipes' keys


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
        source = os.fspath(factory)
        factory = _Whole(source if source.startswith(HUB) else str(Path(source).expanduser().absolute()))
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(
            f"load_model wants a class or function that builds the module, not a {type(factory).__name__}: "
            "write load_model(Net) or load_model(lambda: Net(14)), so that envs can share one copy."
        )
    here, wanted = context(), SpeedUps(half, compile, join_calls)
    # A link is not followed here: one that is moved on to another file is still the same request.
    path = None if weights is None else Path(weights).expanduser().absolute()
    request = factory_key(factory), path
    # Within a run a changed file does not count, since an env that restarts must see as the others do.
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
            model.on_call, run.loaded[key] = _note_use, model  # a module may keep it from before the run
        model.check_finite &= check_finite
        _note_use(model, here)
        return model


def _version(path: Path) -> Hashable:
    """What tells a retrained file or folder from the one loaded earlier in a long-lived process."""
    with suppress(OSError):
        stats = [each.stat() for each in (sorted(path.iterdir()) if path.is_dir() else [path])]
        return tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in stats)
    return None


def _note_use(model: Model, here: Context) -> None:
    """Counts the model among the run's, and gives it any weights that were pushed before."""
    run = _runs[here.log_dir]
    if model not in run.used or not (run.used[model] or here.evaluation):
        with _lock:
            if model not in run.used and model.name in run.pushed:
                model.offer(run.pushed[model.name], take=True)
            run.used[model] = run.used.get(model, False) or not here.evaluation


def uses(run: RunKey) -> Uses:
    """The models that this process's envs see through, if they are pinned."""
    used = _runs[run].used.copy()  # an env's thread may be loading another
    models = [
        Use(model.identity, model.request, in_training)
        for model, in_training in used.items()
        if model.request
    ]
    return Uses(models, dict(_runs[run].marks))


def push_marks(weights: Mapping[str, bytes]) -> dict[str, int]:
    """What tells these pushed files from earlier ones."""
    return {name: zlib.crc32(content) for name, content in weights.items()}


def loaded_models(run: RunKey) -> list[LocalModel]:
    """Those of the run's models that this process holds itself."""
    return [model for model in _runs[run].used.copy() if isinstance(model, LocalModel)]


def load_for_process(recipe: Recipe) -> tuple[Identity, str]:
    """Loads a model that an env's own process asks for. Returns its identity and its device."""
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
    """The outputs for such a process, which checks them itself."""
    return _runs[context().log_dir].lent[key].answer(call)


def model_for(run: RunKey, weights: bytes, wanted: str | None) -> str:
    """The name of the one model that the content of this weights file fits."""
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
        missing = f"No model is named {wanted!r}." if wanted else "No model is there."
        raise WeightsError(" ".join(problems) or f"{missing} {loaded}")
    (name,) = fitting
    if sum(model.name == name for model in used) > 1:
        raise WeightsError(f"Several models are named {name}. Give their weights files different names.")
    return name


def push(run: RunKey, weights: Mapping[str, bytes]) -> None:
    """Loads new weights, by model name. They also hold for models that are loaded later."""
    with _lock:
        own = _runs[run]
        for model in own.used:
            if weights.get(model.name) not in (None, own.pushed.get(model.name)):
                model.offer(weights[model.name], take=True)
        own.pushed.update(weights)
        own.marks.update(push_marks(weights))


def begin_run(run: RunKey, pin_factories: bool) -> None:
    """Takes the run's setting of that name."""
    _runs[run].pin_factories = pin_factories


def end_run(run: RunKey) -> None:
    """Lets go of a run's models, and of any from outside it that have taken its pushed weights."""
    with _lock:
        ended, outside = _runs.pop(run, _Run()), _runs[None]
        outside.loaded = {
            key: model
            for key, model in outside.loaded.items()
            if not (model in ended.used and model.name in ended.pushed)
        }
