"""From the `env` setting to a function that builds one."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from marl.errors import ConfigError, nearest

Creator = Callable[[Any], Any]  # takes RLlib's EnvContext: a dict of `env_config`

BUNDLED = {
    "active-pose": "marl.envs.active_pose:ActivePose",
    "cue-matching": "marl.envs.games:CueMatching",
    "two-step": "marl.envs.games:TwoStep",
    "vmas": "marl.envs.vmas:Vmas",
}
OUTSIDE_PACKAGES = ("lbforaging", "mpe2")  # that presets use
registered: dict[str, Creator] = {}


def register_env(name: str, creator: Creator) -> None:
    """Makes `name` usable as `env`. `creator` gets one argument, the `env_config` as an EnvContext."""
    if not isinstance(name, str) or not callable(creator):
        raise TypeError(
            'register_env takes a name and a function: register_env("scene", lambda config: ...).'
        )
    registered[name] = creator


def check_name(env: str, folders: list[str]) -> None:
    """Refuses a name that cannot resolve. It imports none of the user's code, which may need a GPU."""
    module, colon, _ = env.partition(":")
    if env in registered or env in BUNDLED:
        return
    if colon:
        top = module.partition(".")[0]
        if not top or module.endswith(".py") or "/" in module:
            raise ConfigError(
                f"env: {env!r} must be a module's name and a callable, as in my_scene:make_env."
            )
        found = importlib.machinery.PathFinder.find_spec(top, folders)
        if not (found or top in sys.modules or importlib.util.find_spec(top)):
            cure = f" Run: pip install {top}" if top in OUTSIDE_PACKAGES else ""
            raise ConfigError(
                f"env: there is no module {top!r}, installed or in {' or '.join(folders)}.{cure}"
            )
        return

    if not gymnasium_spec(env):
        raise ConfigError(
            f"env: {env!r} is not registered.{nearest(env, [*BUNDLED, *registered, *gymnasium.registry])} "
            "Name your own as module:callable, or as module:Id if importing that module registers it."
        )


def find_creator(env: str, elsewhere: Callable[[str], Creator | None] = lambda name: None) -> Creator:
    """`elsewhere` looks a name up in another registry, such as Tune's."""
    if creator := registered.get(env) or elsewhere(env):
        return creator
    module_name, _, name = BUNDLED.get(env, env).rpartition(":")
    attributes: list[str] = []
    if module_name:
        module = _import(module_name)
        attributes = dir(module)
        if callable(target := _attribute(module, name)):
            return lambda config: call_with_keywords(target, config)
        if creator := registered.get(name) or elsewhere(name):
            return creator
    if not (spec := gymnasium_spec(name)):
        raise ConfigError(
            f"env: {env!r} names no callable, registered env or Gymnasium id."
            + nearest(name, [*attributes, *registered, *gymnasium.registry])
        )
    return gymnasium_creator(spec)


def gymnasium_spec(name: str) -> EnvSpec | None:
    return gymnasium.registry.get(name)


def gymnasium_creator(spec: EnvSpec) -> Creator:
    # Gymnasium's checker warns about a list of rewards, which is how teams report theirs.
    return lambda config: gymnasium.make(spec, **{"disable_env_checker": True, **config})


def class_creator(kind: type) -> Creator:
    """For `env=SomeClass`: RLlib's convention of one config argument if it has that, else keywords."""
    first = next(iter(inspect.signature(kind).parameters), "")
    if first in ("config", "env_config", "env_context", "cfg", "_"):
        return kind
    return lambda config: call_with_keywords(kind, config)


def call_with_keywords(target: Callable[..., Any], config: Mapping[str, Any]) -> Any:
    signature = inspect.signature(target)
    try:
        signature.bind(**config)
    except TypeError as error:
        unknown = next((key for key in config if key not in signature.parameters), "")
        raise ConfigError(
            "env_config does not fit "
            f"{getattr(target, '__name__', target)}({', '.join(signature.parameters)}): "
            f"{error}.{nearest(unknown, signature.parameters)}"
        ) from None
    return target(**config)


def find_callable(source: Any, key: str) -> Any:
    """What a setting names as `module:callable`, or in Python holds itself."""
    if callable(source):
        return source
    module_name, _, name = source.partition(":")
    module = _import(module_name, key)
    if not callable(target := _attribute(module, name)):
        raise ConfigError(f"{key}: {module_name} has no callable {name!r}.{nearest(name, dir(module))}")
    return target


def _attribute(target: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        target = getattr(target, part, None)
    return target


def _import(name: str, key: str = "env") -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise ConfigError(f"{key}: there is no module {name!r}.") from None
