"""Inspects model factories, to tell whether two build the same model and to pickle them without their env."""

import argparse
import dis
import functools
import inspect
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

from torch import nn

Factory = Callable[[], nn.Module]
PLAIN = str | bytes | int | float | os.PathLike | None
MAX_DEPTH = 12
SAFE_REPR = reprlib.Repr()  # the `repr` of a half-built env may raise
SAFE_REPR.maxother = 10_000


def factory_key(value: object, depth: int = 0) -> object:
    """A key that is equal for factories that run the same code on the same values.

    Each env makes its own `lambda: Net(self.joints)`, so comparing functions by identity would load one copy
    per env. For a captured variable such as `self`, only the attributes that the code reads count. When in
    doubt the keys differ, since an extra copy is better than the wrong model.
    """

    def key(inner: object) -> object:
        return factory_key(inner, depth + 1)

    if isinstance(value, type | PLAIN):
        return type(value), value
    if depth > MAX_DEPTH:
        return _Same(value)
    if isinstance(value, functools.partial):
        return key(value.func), key(value.args), key(value.keywords)
    if inspect.ismethod(value) and inspect.isfunction(function := value.__func__):
        return key(function), key(_uses(function.__code__, function.__code__.co_varnames[0], value.__self__))
    if inspect.isfunction(value):
        code, inputs = value.__code__, _variables(value)
        used = {name: _uses(code, name, each) for name, each in inputs.items()}
        return code, _Same(value.__globals__), key([used, value.__defaults__, value.__kwdefaults__])
    if isinstance(value, Mapping):
        return frozenset((name, key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(key, value))
    if _is_record(value):
        return type(value), key(getattr(value, "__dict__", None) or _Same(value))
    return value if type(value).__hash__ is not None else _Same(value)


def key_text(key: object) -> str:
    """A factory's key as text, which is the same in every process."""
    if isinstance(key, tuple | frozenset):
        parts = list(map(key_text, key))
        return str(parts if isinstance(key, tuple) else sorted(parts))
    if isinstance(key, CodeType):
        return key_text((key.co_qualname, key.co_names, key.co_consts))
    if isinstance(key, _Same):
        return "" if isinstance(key.value, dict) else key_text(key.value)  # a dict is a function's globals
    return repr(key) if isinstance(key, PLAIN) else re.sub(r"0x[0-9a-f]+", "", SAFE_REPR.repr(key))


def _is_record(value: object) -> bool:
    return isinstance(value, SimpleNamespace | argparse.Namespace) or hasattr(value, "__dataclass_fields__")


def _variables(function: FunctionType) -> dict[str, object]:
    """The variables that a function captures, and the global data that it reads and does not write."""
    found, instructions = inspect.getclosurevars(function), list(dis.get_instructions(function))
    written = {each.argval for each in instructions if each.opname == "STORE_GLOBAL"}
    writes_items = any(each.opname == "STORE_SUBSCR" for each in instructions)
    data = {
        name: value
        for name, value in found.globals.items()
        if (isinstance(value, PLAIN | Mapping | list | tuple) or _is_record(value))
        and not (name in written or isinstance(value, type))
        and not (writes_items and isinstance(value, dict | list))
    }
    return data | dict(found.nonlocals)


def _uses(code: CodeType, name: str, value: object) -> dict[str, object]:
    """The parts of the variable `name` that `code` reads, by dotted path: some attributes, or all of it."""
    uses: dict[str, object] = {}
    path, reached = "", value
    # From Python 3.13, LOAD_FAST also hands a captured variable to an inner function, which reads nothing.
    loads = ["LOAD_DEREF"] if name in code.co_cellvars + code.co_freevars else ["LOAD_FAST", "LOAD_GLOBAL"]
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if path and operation in ("LOAD_ATTR", "LOAD_METHOD") and _has_own(reached, argument):
            path, reached = f"{path}.{argument}", getattr(reached, argument)
            continue
        if path and not (isinstance(reached, list) and argument == "append"):  # `append` reads nothing
            uses[path] = reached
        loaded = argument if isinstance(argument, tuple) else (argument,)  # Python 3.13 loads two at once
        is_load = any(each in operation for each in loads)
        path, reached = name if is_load and loaded[-1] == name else "", value
        if is_load and name in loaded[:-1]:
            uses[name] = value
    for inner in code.co_consts:
        if inspect.iscode(inner) and name in inner.co_freevars:
            uses |= _uses(inner, name, value)
    return uses


def _has_own(value: object, attribute: str) -> bool:
    """Whether this lookup reads only `attribute`. A container's method, such as `get`, may read anything."""
    return hasattr(value, attribute) and not isinstance(value, Mapping | list | tuple | str | os.PathLike)


class _Same:
    """Compares by identity, and keeps the object alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def without_envs(value: object, names: tuple[str, ...] = ()) -> Any:
    """Copies a factory, replacing any env that it captures with just the attributes that its code uses.

    Otherwise, pickling `lambda: Net(self.joints)` for a model server would send the whole env.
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
