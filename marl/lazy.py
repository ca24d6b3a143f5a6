"""Lazy imports, because Ray and torch take seconds to load.

`import marl` must need only the standard library, since the reaper process runs without site-packages.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def lazy_exports(package: str, modules: dict[str, list[str]]) -> Callable[[str], Any]:
    """A module `__getattr__` that imports subpackages, and the names listed in `modules`, on first use."""
    owners = {name: module for module, names in modules.items() for name in names}

    def attribute(name: str) -> object:
        if name in owners:
            return getattr(importlib.import_module(f"{package}.{owners[name]}"), name)
        if not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return attribute


def listing(package: str, *subpackages: str) -> Callable[[], list[str]]:
    """A module `__dir__` that lists `__all__`, the subpackages and the dunders, without importing any."""
    module = sys.modules[package]
    return lambda: [*module.__all__, *subpackages, *(name for name in vars(module) if name.startswith("__"))]


def after_import(module: str, plugin: str) -> None:
    """Calls `plugin.install()` right after `module` is imported, or now if it already has been."""

    def install() -> None:
        importlib.import_module(plugin).install()

    if module in sys.modules:
        install()
    else:
        sys.meta_path.insert(0, _Watcher(module, install))


class _Watcher:
    """An import finder that runs a callback after one particular module has loaded."""

    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self._module, self._action = module, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """The watched module's spec, patched to run the callback. None for any other module."""
        spec = PathFinder.find_spec(name, path) if name == self._module else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
