"""`env_python`: building an env on another interpreter, which has neither marl nor its libraries."""

from collections.abc import Mapping
from typing import Any

from marl.envs.adapters import old_gym
from marl.envs.calling import call_with_config
from marl.envs.hosting.process import EnvProcess
from marl.errors import ConfigError, EnvError, nearest


def build_foreign(
    process: EnvProcess, python: str, name: str, config: Mapping[str, object], seed: int
) -> Any:
    """Builds the env `module:callable`, `module:Id` or `Id` in that process, and returns a proxy for it."""
    try:
        process.call("seed_globals", seed)
    except EnvError as error:
        last = str(error.__cause__ or error).strip().splitlines()[-1]
        raise ConfigError(
            f"env_python: {python} needs to be Python 3.8 or later, with NumPy. {last}"
        ) from error
    module_name, _, target = name.rpartition(":")
    attributes: list[str] = []
    if module_name:
        try:
            found = process.call("importlib:import_module", module_name)
        except ModuleNotFoundError as error:
            raise ConfigError(f"env: {python} cannot import {module_name!r}. {error}.") from error
        process.call("seed_globals", seed)  # it may have imported torch
        attributes = dir(found)
        for part in target.split("."):
            found = getattr(found, part, None)
        if callable(found):
            return call_with_config(found, config)
    for library in ("gymnasium", "gym"):
        try:
            registry = process.call("importlib:import_module", f"{library}.envs.registration").registry
        except ModuleNotFoundError:
            continue
        if target in (specs := getattr(registry, "env_specs", registry)):
            if library == "gym":
                return old_gym.make(specs[target], config)
            return process.call("gymnasium:make", target, **{"disable_env_checker": True, **config})
    raise ConfigError(
        f"env: {name!r} names no callable, Gymnasium id or gym id that {python} knows."
        + nearest(target, attributes)
    )
