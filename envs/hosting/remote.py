"""Proxies for the objects of an env's process, as callbacks and `env_python` use them, and its exceptions."""

import builtins
import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from marl.envs.hosting import server
from marl.errors import EnvError, RemoteTraceback

Call = Callable[..., Any]  # takes a function in the other process, and its arguments


class Remote:
    """An object in another process. Attributes are read and set there; plain values come as copies."""

    def __init__(self, call: Call, key: int, is_routine: bool) -> None:
        vars(self).update(_remote_call=call, _remote_key=key, _remote_routine=is_routine)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        value = self._remote_call("builtins:getattr", self, name)
        if isinstance(value, Remote) and value._remote_routine:  # spares each step a round trip
            vars(self)[name] = value
        return value

    def __setattr__(self, name: str, value: object) -> None:
        vars(self).pop(name, None)
        self._remote_call("builtins:setattr", self, name, value)

    def __getitem__(self, key: object) -> Any:
        return self._remote_call("operator:getitem", self, key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._remote_call("builtins:list", self))

    def __len__(self) -> int:
        return self._remote_call("builtins:len", self)

    def __bool__(self) -> bool:
        return self._remote_routine or self._remote_call("builtins:bool", self)

    def __dir__(self) -> list[str]:
        return self._remote_call("builtins:dir", self)

    def __copy__(self) -> "Remote":
        return self._remote_call("copy:copy", self)

    def __repr__(self) -> str:
        with suppress(EnvError):
            return self._remote_call("builtins:repr", self)
        return "<an object of a process that has ended>"

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("An object in an env's own process cannot be sent on. Send its attributes.")


class RemoteCallable(Remote):
    """A Remote that can be called."""

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        return self._remote_call(self, *arguments, **keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature(
            [
                inspect.Parameter(
                    name, kind, default=(None if is_none else ...) if optional else inspect.Parameter.empty
                )
                for name, kind, optional, is_none in self._remote_call("parameters_of", self)
            ]
        )


def call_beside(value: object, function: str, *arguments: object) -> Any:
    """Calls a function of the server module in the process that holds `value`."""
    if isinstance(value, Remote):
        return value._remote_call(function, *arguments)
    return getattr(server, function)(*arguments)


def class_names(value: object) -> list[str]:
    """The full names of an object's class and its base classes. The object may be in another process."""
    return call_beside(value, "class_names", value)


def revived(description: Mapping[str, Any]) -> Exception:
    """Rebuilds an exception from its description: the same class, or one with its name and built-in base."""
    if "pickled" in description:
        error = pickle.loads(description["pickled"])
    else:
        base = getattr(builtins, description["base"])
        base = Exception if issubclass(base, BaseExceptionGroup | UnicodeError) else base
        error = type(description["kind"], (base,), {"__str__": Exception.__str__})(description["text"])
        if description["attribute"]:
            error.name = description["attribute"]
    error.__notes__ = description["notes"]
    error.__cause__ = RemoteTraceback(f"\n{description['traceback']}")
    return error
