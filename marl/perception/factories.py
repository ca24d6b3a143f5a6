"""Looking inside model factories: whether two build the same model, and what of one must be pickled."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from torch import nn

Factory = Callable[[], nn.Module]
MAX_DEPTH = 6


def factory_key(value: object, names: tuple[str, ...] = (), depth: int = 0) -> object:
    """A key that is equal for factories that run the same code on the same values.

    Each env makes its own `lambda: Net(self.joints)`, so the function's identity would give each a copy.
    Of a captured object, such as `self`, only the attributes that the code `names` count. In doubt, keys
    differ: a spare copy is better than the wrong model.
    """

    def key(inner: object, inner_names: tuple[str, ...] = names) -> object:
        return factory_key(inner, inner_names, depth + 1)

    if isinstance(value, type | str | bytes | int | float | os.PathLike | None):
        return value
    if depth > MAX_DEPTH:
        return _Same(value)
    if isinstance(value, functools.partial):
        return key(value.func), key(value.args, ()), key(value.keywords, ())
    if inspect.ismethod(value):
        return key(value.__func__), key(value.__self__, value.__func__.__code__.co_names)
    if inspect.isfunction(value):
        captured = inspect.getclosurevars(value).nonlocals
        inputs = [captured, value.__defaults__, value.__kwdefaults__]
        return value.__code__, _Same(value.__globals__), key(inputs, value.__code__.co_names)
    if isinstance(value, Mapping):
        return frozenset((name, key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(key, value))
    if isinstance(value, SimpleNamespace) or hasattr(value, "__dataclass_fields__"):
        return type(value), key(getattr(value, "__dict__", None) or _Same(value))
    read = {name: getattr(value, name) for name in names if hasattr(value, name)}
    if read and not inspect.ismodule(value):
        return type(value), key(read)
    return value if type(value).__hash__ is not None else _Same(value)


class _Same:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def without_envs(value: object, names: tuple[str, ...] = ()) -> Any:
    """A copy that holds, of a captured env, only the attributes that its code `names`.

    `lambda: Net(self.joints)` would else send a whole env to a model server.
    """
    if isinstance(value, functools.partial):
        keywords = {key: without_envs(item) for key, item in value.keywords.items()}
        return functools.partial(without_envs(value.func), *map(without_envs, value.args), **keywords)
    if inspect.ismethod(value) and _is_env(value.__self__):
        function = value.__func__
        return functools.partial(function, without_envs(value.__self__, function.__code__.co_names))
    if inspect.isfunction(value) and value.__closure__ and not names:
        names = value.__code__.co_names or ("",)
        cells = tuple(CellType(without_envs(cell.cell_contents, names)) for cell in value.__closure__)
        copy = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        copy.__kwdefaults__ = value.__kwdefaults__
        return copy
    if not _is_env(value):
        return value
    if not names:
        raise TypeError("the factory needs its env")
    used = {name: without_envs(getattr(value, name)) for name in names if hasattr(value, name)}
    if not used:
        raise TypeError("the factory passes its env on")
    return SimpleNamespace(**used)


def _is_env(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "reset")
