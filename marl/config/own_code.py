"""The user's own code in an experiment: its algorithm, and whatever else is named as `module:name`."""

import sys
from collections.abc import Sequence
from typing import Any

from marl.envs.registry import check_module, find_callable, import_named
from marl.errors import ConfigError
from marl.schema.section import Values

CODE_KEYS = ("mixer", "extra_loss")
registered_algorithms: dict[str, Any] = {}  # the classes, by `module:name`


def find_algorithm(source: str, folders: Sequence[str]) -> Any:
    """The Algorithm that `module:name` stands for. Importing its module loads Ray and torch."""
    check_module(source, folders, "algorithm")
    add_to_path(folders)
    import_named(source.partition(":")[0], "algorithm")
    found = registered_algorithms.get(source) or find_callable(source, "algorithm")
    if not hasattr(found, "config_class"):
        raise ConfigError(f"algorithm: {source} is not something that marl.register_algorithm has made.")
    return found


def add_to_path(folders: Sequence[str]) -> None:
    """Lets this process import from the folders."""
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]


def importable_name(code: object, registered_as: str = "") -> str | None:
    """The `module:name` by which another program can find a class or a function, if there is one."""
    module, name = getattr(code, "__module__", "__main__"), getattr(code, "__qualname__", "<instance>")
    return None if module == "__main__" or "<" in name else f"{module}:{registered_as or name}"


def named_code(settings: Values) -> Values:
    """Settings whose `mixer` and `extra_loss` are given by name, where they have one."""
    given = {key: code for key in CODE_KEYS if callable(code := settings.get(key))}
    return settings | {key: importable_name(code) or code for key, code in given.items()}
