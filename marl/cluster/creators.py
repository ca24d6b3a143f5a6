"""Getting an env's creator from the process that registered it to the runners."""

from functools import partial

from ray import cloudpickle, tune

from marl.cluster.compat import env_registered_with_tune
from marl.envs import registry
from marl.envs.calling import call_class
from marl.envs.registry import Creator


def publish(env: object) -> None:
    """Registers the env with Tune, whose registry reaches trials. Ours is only in this process."""
    if not isinstance(env, str):
        return
    if env in registry.registered:
        tune.register_env(env, registry.registered[env])
    elif not _registered(env) and (creator := registry.id_creator(env)):
        tune.register_env(env, creator)


def pack(env: str | type, folders: list[str]) -> bytes | None:
    """A registered creator, pickled, so that its imports wait until the runner holds its GPU.

    None for a name that runners resolve themselves. Refuses a name that none could.
    """
    if isinstance(env, type):
        return cloudpickle.dumps(partial(call_class, env))
    if creator := _registered(env) or registry.id_creator(env):  # the user's script may have registered an id
        return cloudpickle.dumps(creator)
    registry.check_name(env, folders)
    return None


def unpack(env: str | type, packed: bytes | None) -> Creator:
    """The creator, from what `pack` returned."""
    if packed is not None:
        return cloudpickle.loads(packed)
    return partial(call_class, env) if isinstance(env, type) else registry.find_creator(env, _registered)


def _registered(name: str) -> Creator | None:
    return registry.registered[name] if name in registry.registered else env_registered_with_tune(name)
