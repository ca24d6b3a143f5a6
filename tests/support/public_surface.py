"""Lists what programs may use: `python tests/support/public_surface.py` prints a line for each thing."""

import importlib
import inspect
from pathlib import Path

import typer

import marl.configs
from marl.cli import app
from marl.config.algorithm_settings import SETTINGS
from marl.config.run_settings import RunSettings, Sweep
from marl.envs.active_pose.options import Options
from marl.envs.registry import BUNDLED
from marl.schema.section import Section

MODULES = [
    "marl",
    "marl.algorithms",
    "marl.algorithms.parts",
    "marl.envs",
    "marl.envs.active_pose",
    "marl.errors",
    "marl.simulators",
]
# Of an algorithm; RLlib's own methods are RLlib's to keep.
METHODS = [
    "from_checkpoint",
    "get_module",
    "placement",
    "push_perception_weights",
    "restore_from_path",
    "save_to_path",
]


def parameters(name, target):
    """With its place, where it can be given by position."""
    yield name
    for place, each in enumerate(inspect.signature(target).parameters.values()):
        if each.name != "self" and not each.name.startswith("_"):
            where = f" at {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({each.name}{where}{', optional' if each.default is not each.empty else ''})"


def members(name, target):
    if not inspect.isclass(target):
        yield from parameters(name, target)
    elif issubclass(target, BaseException):
        yield from (f"{name} is a {kind.__name__}" for kind in target.__mro__[:-2])
    elif name.startswith("marl.algorithms."):
        yield name
        for method in METHODS if name == "marl.algorithms.QMIX" else ():
            yield from parameters(f"{name}.{method}", getattr(target, method))
    else:
        yield from parameters(name, target)
        for key, method in vars(target).items():
            if inspect.isfunction(method) and not key.startswith("_"):
                yield from parameters(f"{name}.{key}", method)


def keys(prefix, section):
    for key, field in section.fields().items():
        yield f"{prefix}{key}"
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Section):
            yield from keys(f"{prefix}{key}.", field.annotation)


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for name in ("CueMatching", "TwoStep"):
        yield from parameters(
            f"marl.envs.games.{name}", getattr(importlib.import_module("marl.envs.games"), name)
        )
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name} {flag}" for each in command.params for flag in each.opts)
    shared = set.intersection(*(set(keys("", section)) for section in SETTINGS.values()))
    yield from (f"key {key}" for key in shared)
    for name, section in SETTINGS.items():
        yield from (f"key of {name} {key}" for key in set(keys("", section)) - shared)
    for prefix, section in (("", RunSettings), ("sweep.", Sweep), ("of active-pose ", Options)):
        yield from keys(f"key {prefix}", section)
    yield from (f"env {name}" for name in BUNDLED)
    yield from (f"preset {file.stem}" for file in Path(marl.configs.__file__).parent.glob("*.yaml"))


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
