"""The server in an env's process: it makes the runner's calls, and holds the objects that they return."""

from __future__ import annotations

import enum
import faulthandler
import importlib
import inspect
import os
import pickle
import random
import signal
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from .channel import Channel, described  # noqa: TID251 (another interpreter has no `marl`)

DUMP_SIGNAL = signal.SIGUSR2  # makes the process write its threads' stacks
BUILT_IN: tuple[Any, ...] = (tuple, list, str, int, float)  # their subclasses are sent as these types


class PlainEnvContext(dict):
    """RLlib's EnvContext, for a process that has not imported RLlib."""

    remote = recreated_worker = False

    def __init__(
        self, values: Mapping[str, Any], worker_index: int, vector_index: int, num_workers: int
    ) -> None:
        super().__init__(values)
        self.worker_index, self.vector_index, self.num_workers = worker_index, vector_index, num_workers


class WatchedOptions(dict):
    """A reset's options, which add each key that is looked up to `read`. Using the whole dict reads all."""

    read: set[Any]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)


def _noting(name: str, by_key: bool) -> Any:
    def method(self: WatchedOptions, *arguments: Any) -> Any:
        self.read.update(arguments[:1] if by_key else dict.keys(self))
        return getattr(dict, name)(self, *arguments)

    return method


for _name in ("__getitem__", "__contains__", "get", "pop", "setdefault"):
    setattr(WatchedOptions, _name, _noting(_name, by_key=True))
# With an `__iter__` of its own, `dict(options)` and `**options` look each key up too.
for _name in ("__iter__", "__eq__", "__ne__", "__or__", "__ror__", "copy", "items", "popitem", "values"):
    if hasattr(dict, _name):
        setattr(WatchedOptions, _name, _noting(_name, by_key=False))


class OptionsWatch:
    """Finds out which of its reset's options an env reads."""

    def __init__(self) -> None:
        self._read: set[Any] = set()
        self._latest: Any = lambda: None

    def call(self, reset: Any, /, *arguments: object, options: Any, **keywords: object) -> object:
        """Calls `reset`, and records which of the `options` it reads."""
        watched = WatchedOptions(options)
        watched.read, self._latest = self._read, weakref.ref(watched)
        return reset(*arguments, **keywords, options=watched)

    def heard(self) -> tuple[list[Any], bool]:
        """The keys that have been read, and whether the env still holds the latest options."""
        return [key for key in self._read if isinstance(key, (str, int, float))], self._latest() is not None


class Server:
    """Answers each request with a value, or with a reference if the value cannot be sent."""

    def __init__(self, files: dict[str, int]) -> None:
        for file in files.values():
            os.set_inheritable(file, False)
        faulthandler.enable(files["trace"])
        faulthandler.register(DUMP_SIGNAL, files["trace"])
        self._channel = Channel(files["calls"], files["calls_memory"], self.pack, self._unpack)
        self._held: dict[int, list[Any]] = {}  # by id: the object, and how many references to it are out

    def serve(self) -> None:
        """Answers requests until the runner closes the connection."""
        with suppress(ConnectionError):
            while True:
                self._answer()

    def call(self, function: Any, /, *arguments: object, **keywords: object) -> object:
        """Calls a function, which may be given by name: `module:function`, or one of this module's."""
        if isinstance(function, str):
            module, _, name = function.rpartition(":")
            function = getattr(importlib.import_module(module or __name__), name)
        return function(*arguments, **keywords)

    def pack(self, value: Any) -> Any:
        """Packs a value for the channel: as plain data if it can be converted, and else as a reference."""
        if isinstance(value, enum.Enum):
            return "value", value.value
        if isinstance(value, Mapping) and not _is_space(value):
            return "value", dict(value)
        for kind in BUILT_IN:
            if isinstance(value, kind):
                return "value", kind(value)
        if any(kind.__name__ == "Tensor" for kind in type(value).__mro__) and hasattr(value, "detach"):
            return "value", value.detach().cpu().numpy()
        if hasattr(type(value), "__array__") and not isinstance(value, (np.ndarray, np.generic)):  # as JAX's
            return "value", np.asarray(value)
        self._held.setdefault(id(value), [value, 0])[1] += 1
        return "reference", id(value), callable(value), inspect.isroutine(value)

    def describe(self, error: BaseException) -> dict[str, Any]:
        """An exception as the plain data that is sent to the runner."""
        return described(error)

    def _answer(self) -> None:
        try:
            function, arguments, keywords, released = self._channel.receive()
            for key, count in released:
                self._held[key][1] -= count
                if not self._held[key][1]:
                    del self._held[key]
            try:
                value = self.call(function, *arguments, **keywords)
            except SystemExit as error:  # many simulator wrappers leave this way when they lose their binary
                raise RuntimeError(f"the env called sys.exit({error.code!r})") from error
            self._channel.send((True, value))
        except Exception as error:  # if the runner has gone, this fails too
            self._channel.send((False, self.describe(error)))

    def _unpack(self, kind: str, content: Any) -> Any:
        if kind == "env_config":
            return PlainEnvContext(*content)
        return self._held[content][0] if kind == "reference" else pickle.loads(content)


def seed_globals(seed: int) -> None:
    """Seeds the generators that an env may share with its whole process."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def class_names(value: object) -> list[str]:
    """The full names of an object's class and its base classes."""
    return [f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__]


def defining_module(value: object, name: str) -> str | None:
    """The module of the class that defines an attribute: "" for an instance attribute, None for none."""
    if name in getattr(value, "__dict__", ()):
        return ""
    return next((kind.__module__ for kind in type(value).__mro__ if name in vars(kind)), None)


def parameters_of(function: Any) -> list[tuple[str, int, bool, bool]]:
    """Each parameter's name and kind, whether it has a default, and whether that is None."""
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, int(p.kind), p.default is not p.empty, p.default is None) for p in parameters]


def _is_space(value: object) -> bool:
    return any(name.startswith("gym") and ".spaces." in name for name in class_names(value))


def main(files: dict[str, int]) -> None:
    """Serves an env of another interpreter."""
    Server(files).serve()
