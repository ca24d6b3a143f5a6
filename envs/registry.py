"""Resolves the `env` setting to a function that builds the env."""

import importlib
import importlib.machinery
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium

from marl.envs.adapters import old_gym
from marl.envs.calling import call_with_config
from marl.errors import ConfigError, nearest

Creator = Callable[[Any], object]  # takes RLlib's EnvContext: a dict of `env_config`

BUNDLED = {
    "active-pose": "marl.envs.active_pose:ActivePose",
    "cue-matching": "marl.envs.games:CueMatching",
    "doom-team": "marl.envs.doom_team:DoomTeam",
    "godot": "marl.envs.engines.godot:Godot",
    "overcooked": "marl.envs.jaxmarl:Overcooked",
    "smax": "marl.envs.jaxmarl:Smax",
    "sumo-grid": "marl.envs.sumo_grid:SumoGrid",
    "two-step": "marl.envs.games:TwoStep",
    "unity": "marl.envs.engines.unity:Unity",
    "vmas": "marl.envs.vmas:Vmas",
}
OUTSIDE_PACKAGES = ("lbforaging", "mpe2")  # third-party packages that presets use
# By bundled env: the pip extra that it needs, and that extra's modules.
EXTRAS = {
    "doom-team": ("doom", ["vizdoom", "transformers"]),
    "overcooked": ("jaxmarl", ["jaxmarl"]),
    "smax": ("jaxmarl", ["jaxmarl"]),
    "sumo-grid": ("sumo", ["sumo_rl", "libsumo"]),
}
registered: dict[str, Creator] = {}


def register_env(name: str, creator: Creator) -> None:
    """Registers an env under a name that the `env` setting can use.

    Args:
        name: The env's name.
        creator: Builds one env. It gets one argument: `env_config`, as RLlib's dict-like `EnvContext`.
    """
    if not isinstance(name, str) or not callable(creator):
        raise TypeError(
            'register_env takes a name and a function: register_env("scene", lambda config: ...).'
        )
    registered[name] = creator


def own_shard_size(env: object, config: Mapping[str, object]) -> int | None:
    """The default `env_shard_size` of a bundled env, which lets each of its simulators step independently."""
    return 1 if env == "active-pose" and config.get("tier") != "keypoints" else None


def check_name(env: str, folders: list[str]) -> None:
    """Raises ConfigError if `env` cannot be found. Imports no user code, since that may need a GPU."""
    if env in registered:
        return
    if env in BUNDLED:
        extra, needed = EXTRAS.get(env, ("", []))
        if missing := " and ".join(name for name in needed if not importlib.util.find_spec(name)):
            raise ConfigError(f"env: {env} needs {missing}. Run: pip install 'marl-sim[{extra}]'")
    elif ":" in env:
        check_module(env, folders)
    elif not id_creator(env):
        raise ConfigError(
            f"env: {env!r} is not registered.{nearest(env, [*BUNDLED, *_known_names()])} "
            "Give your own env as module:callable, or as module:Id if importing that module registers it."
        )


def check_module(source: str, folders: Sequence[str], key: str = "env") -> None:
    """Raises ConfigError if the module of `module:name` cannot be found. Does not import it."""
    module = source.partition(":")[0]
    top = module.partition(".")[0]
    if not top or module.endswith(".py") or "/" in module:
        example = "my_scene:make_env" if key == "env" else "my_lab:Mine"
        raise ConfigError(f"{key}: {source!r} must be a module's name and a callable, as in {example}.")
    found = importlib.machinery.PathFinder.find_spec(top, list(folders))
    if not (found or top in sys.modules or importlib.util.find_spec(top)):
        advice = f" Run: pip install {top}" if top in OUTSIDE_PACKAGES else ""
        places = " or ".join(folders)
        raise ConfigError(f"{key}: there is no module {top!r}, installed or in {places}.{advice}")


def find_creator(env: str, elsewhere: Callable[[str], Creator | None] = lambda name: None) -> Creator:
    """The creator that `env` names. `elsewhere` looks a name up in another registry, such as Tune's."""
    if creator := registered.get(env) or elsewhere(env):
        return creator
    module_name, _, name = BUNDLED.get(env, env).rpartition(":")
    attributes: list[str] = []
    if module_name:
        module = import_named(module_name)
        attributes = dir(module)
        if callable(target := _attribute(module, name)):
            return partial(call_with_config, target)
        if creator := registered.get(name) or elsewhere(name):
            return creator
    if not (creator := id_creator(name)):
        raise ConfigError(
            f"env: {env!r} names no callable, registered env, Gymnasium id or gym id."
            + nearest(name, [*attributes, *_known_names()])
        )
    return creator


def id_creator(name: str) -> Creator | None:
    """The creator of an id that this process has registered with Gymnasium, or else with old gym."""
    if spec := gymnasium.registry.get(name):
        # Gymnasium's checker warns about a list of rewards, which is how teams report theirs.
        return lambda config: gymnasium.make(spec, **{"disable_env_checker": True, **config})
    if name in (specs := old_gym.registered_specs()):
        return partial(old_gym.make, specs[name])
    return None


def find_callable(source: str | Callable[..., Any], key: str) -> Callable[..., Any]:
    """Imports the callable that a setting gives as `module:callable`. A callable is returned unchanged."""
    if callable(source):
        return source
    module_name, _, name = source.partition(":")
    module = import_named(module_name, key)
    if not callable(target := _attribute(module, name)):
        others = [each for each in dir(module) if each != name]
        raise ConfigError(f"{key}: {module_name} has no callable {name!r}.{nearest(name, others)}")
    return target


def find_python(name: str, folders: Sequence[str]) -> str:
    """The path of the `env_python` interpreter: relative to one of `folders`, or on PATH for a bare name."""
    name = os.path.expanduser(name)
    places = [os.path.join(folder, name) for folder in dict.fromkeys(folders)] if os.sep in name else [name]
    for place in places:
        if found := shutil.which(place):
            return os.path.abspath(found)  # keep symlinks: the target is outside the virtual environment
    where = (
        f"in {' or '.join(dict.fromkeys(folders))}"
        if os.sep in name and not os.path.isabs(name)
        else "on this machine"
    )
    folder = next((each for each in places if os.path.isdir(each)), None)
    cure = f" That is a folder; give its interpreter, {os.path.join(name, 'bin/python')}." if folder else ""
    raise ConfigError(f"env_python: there is no program {name!r} {where}.{cure}")


def _known_names() -> list[str]:
    return [*registered, *gymnasium.registry, *old_gym.registered_specs()]


def _attribute(target: object, dotted: str) -> object:
    for part in dotted.split("."):
        target = getattr(target, part, None)
    return target


def import_named(name: str, key: str = "env") -> ModuleType:
    """Imports the module named in the setting `key`, or raises ConfigError if there is none."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise ConfigError(f"{key}: there is no module {name!r}.") from None
