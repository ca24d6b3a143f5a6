"""Sends an env's creator from the process that registered it to the processes that build the env.

Ray is imported inside functions, since it would add a second to the start of each env process.
"""

import copy
import pickle
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle

from marl.config.settings import Settings
from marl.devices.context import Context
from marl.envs import registry
from marl.envs.calling import call_class
from marl.envs.hosting.server import PlainEnvContext, seed_globals
from marl.envs.registry import Creator
from marl.errors import ConfigError


def publish(env: object) -> None:
    """Copies the env's registration into Tune's registry, which trials can see. marl's is process-local."""
    from ray import tune

    if not isinstance(env, str):
        return
    if env in registry.registered:
        tune.register_env(env, registry.registered[env])
    elif not _registered(env) and (creator := registry.id_creator(env)):
        tune.register_env(env, creator)


def pack(env: str | type, folders: list[str]) -> bytes | None:
    """Pickles the env's creator, so that a runner can delay its imports until it holds its GPU.

    Returns None for a name that runners can resolve themselves, and raises ConfigError for an unknown one.
    """
    if isinstance(env, type):
        creator: Creator | None = partial(call_class, env)
    elif not (creator := _registered(env) or registry.id_creator(env)):  # a script may have registered an id
        registry.check_name(env, folders)
        return None
    try:
        # Ray's copy, if it is loaded, knows any serialisers that the user has registered with Ray.
        return (sys.modules.get("ray.cloudpickle") or cloudpickle).dumps(creator)
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(
            f"env: its creator cannot be sent to another process ({error}). Build unpicklable objects "
            "inside the creator, or name it as module:callable."
        ) from error


def unpack(env: str | type, packed: bytes | None) -> Creator:
    """The env's creator: unpickled from what `pack` returned, or else looked up by name."""
    if packed is not None:
        return pickle.loads(packed)
    return partial(call_class, env) if isinstance(env, type) else registry.find_creator(env, _registered)


@dataclass(frozen=True)
class EnvArguments:
    """The `env_config` and runner count that creators receive, for training and for evaluation."""

    training: tuple[dict[str, Any], int]
    evaluation: tuple[dict[str, Any], int]

    @classmethod
    def of(cls, settings: Settings) -> "EnvArguments":
        """Reads the arguments from a run's settings."""
        values, runners = settings.env_config, settings.num_env_runners
        changed = values | settings.evaluation_config.env_config
        return cls((values, runners), (changed, settings.evaluation_num_env_runners or runners))

    def __call__(self, here: Context) -> dict[str, Any]:
        """One env's EnvContext: its own copy of `env_config`, with its runner and env indices."""
        values, runners = self.evaluation if here.evaluation else self.training
        kind = getattr(sys.modules.get("ray.rllib.env.env_context"), "EnvContext", PlainEnvContext)
        return kind(copy.deepcopy(values), here.runner_index, here.env_index, num_workers=runners)


def build_env(name: str, packed: bytes | None, arguments: EnvArguments, here: Context) -> object:
    """Builds one env inside its own process."""
    create = unpack(name, packed)
    seed_globals(here.seed)  # after the import, so that the libraries which it loads are seeded too
    return create(arguments(here))


def _registered(name: str) -> Creator | None:
    if name in registry.registered or "ray.tune" not in sys.modules:
        return registry.registered.get(name)
    from marl.cluster.compat import env_registered_with_tune

    return env_registered_with_tune(name)
