"""Applies the `env_vars` setting. Does not import RLlib, since model servers use it too."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from marl.schema import secrets


@contextmanager
def variables_set(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a block, then restores only those variables."""
    secrets.note({"env_vars": values})
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def actor_options(values: Mapping[str, str]) -> dict[str, object]:
    """Ray options that set these variables when an actor starts, before it imports the env's module."""
    return {"runtime_env": {"env_vars": dict(values)}} if values else {}
