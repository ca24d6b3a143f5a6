"""Lets RLlib's `Algorithm.from_checkpoint` open marl's checkpoints, which it would call invalid.

This is imported in the middle of RLlib's own import, so it imports little.
"""

import os
from functools import wraps
from importlib import import_module
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm

from marl.errors import ConfigError


def install() -> None:
    """Has `Algorithm.from_checkpoint` hand a checkpoint of marl's to the algorithm that saved it."""
    rllibs = Algorithm.from_checkpoint.__func__

    @wraps(rllibs)
    def from_checkpoint(cls: type, path: Any = None, *arguments: Any, **options: Any) -> Algorithm:
        folder = str(getattr(path, "path", path)).removeprefix("file://")
        if cls is not Algorithm or not os.path.isfile(os.path.join(folder, "policy.safetensors")):
            return rllibs(cls, path, *arguments, **options)
        from marl.config.algorithm_settings import SETTINGS
        from marl.runs.checkpoint import Checkpoint

        if (name := Checkpoint(path).manifest["algorithm"]) not in SETTINGS:
            raise ConfigError(f"{folder} holds your own algorithm {name}. Call from_checkpoint on its class.")
        return getattr(import_module("marl.algorithms"), name.upper()).from_checkpoint(path, **options)

    Algorithm.from_checkpoint = classmethod(from_checkpoint)
