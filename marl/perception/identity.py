"""Telling when two model factories would build the same model."""

import functools
import inspect
import os
from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import Any

MAX_DEPTH = 6


def factory_key(value: Any, names: tuple[str, ...] = (), depth: int = 0) -> Any:
    """Equal for factories that run the same code on the same values.

    Each env makes its own `lambda: Net(self.joints)`, so the function's identity would give each a copy.
    Of a captured object, such as `self`, only the attributes that the code `names` count. In doubt, keys
    differ: a spare copy is better than the wrong model.
    """

    def key(inner: Any, inner_names: tuple[str, ...] = names) -> Hashable:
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

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
