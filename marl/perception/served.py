"""A runner's stand-in for a model that lives on a server."""

import functools
import hashlib
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
from torch import nn

from marl.errors import WeightsError
from marl.perception.batches import Call
from marl.perception.engine import SpeedUps
from marl.perception.model import Model
from marl.perception.weights import load_weights

Ask = Callable[..., Any]  # a ModelStore's method by name, then its arguments


class UnknownModel(LookupError):
    """The server has restarted."""


@dataclass
class Recipe:
    key: str  # equal in all runners that want the same model
    factory: bytes
    weights: Path | None
    trust_pickle: bool
    wanted: SpeedUps
    pushed: bytes | None = None


class ServedModel(Model):
    def __init__(
        self,
        ask: Ask,
        factory: Callable[[], nn.Module],
        weights: Path | None,
        trust_pickle: bool,
        wanted: SpeedUps,
    ) -> None:
        try:
            packed = identity = cloudpickle.dumps(_without_envs(factory))
        except Exception:  # it holds a socket or the like, so what it builds must travel instead
            module = factory().cpu()
            if weights is not None:
                load_weights(module, weights, trust_pickle)
            packed = _pack_module(module)
            tensors = (tensor.flatten().tolist()[:64] for tensor in module.state_dict().values())
            identity = repr([module, *tensors]).encode()
        key = hashlib.sha256(identity + f"{weights} {wanted}".encode()).hexdigest()
        self._ask, self._recipe = ask, Recipe(key, packed, weights, trust_pickle, wanted)
        self.name, self.device = ask("load", self._recipe)

    @property
    def module(self) -> nn.Module:
        raise AttributeError("With perception_sharing: gpu the module is on a server. Call the model itself.")

    def infer(self, call: Call) -> Any:
        return self._about_it("infer", call)

    def offer(self, weights: bytes, take: bool) -> None:
        self._about_it("offer", weights, take)
        if take:
            self._recipe.pushed = weights

    def _about_it(self, method: str, *arguments: Any) -> Any:
        while True:
            try:
                return self._ask(method, self._recipe.key, *arguments)
            except UnknownModel:
                self._ask("load", self._recipe)


def _pack_module(module: nn.Module) -> bytes:
    try:
        return cloudpickle.dumps(lambda: module)
    except Exception as error:
        raise WeightsError(
            f"Neither {type(module).__name__} nor its factory can be sent to a model server ({error}). Use a "
            "factory that holds only plain values, or perception_sharing: runner."
        ) from error


def _without_envs(value: Any, names: tuple[str, ...] = ()) -> Any:
    """`lambda: Net(self.joints)` holds a whole env. Only the attributes that its code names need travel."""
    if isinstance(value, functools.partial):
        keywords = {key: _without_envs(item) for key, item in value.keywords.items()}
        return functools.partial(_without_envs(value.func), *map(_without_envs, value.args), **keywords)
    if inspect.ismethod(value) and _is_env(value.__self__):
        function = value.__func__
        return functools.partial(function, _without_envs(value.__self__, function.__code__.co_names))
    if inspect.isfunction(value) and value.__closure__ and not names:
        names = value.__code__.co_names or ("",)
        cells = tuple(types.CellType(_without_envs(cell.cell_contents, names)) for cell in value.__closure__)
        copy = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        copy.__kwdefaults__ = value.__kwdefaults__
        return copy
    if not _is_env(value):
        return value
    if not names:
        raise TypeError("the factory needs its env")
    used = {name: _without_envs(getattr(value, name)) for name in names if hasattr(value, name)}
    if not used:
        raise TypeError("the factory passes its env on")
    return types.SimpleNamespace(**used)


def _is_env(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "reset")
