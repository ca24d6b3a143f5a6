"""Detects which library an env is from, and picks its adapter."""

from pettingzoo.utils.conversions import aec_to_parallel

from marl.envs.adapters.base import Adapter, UserEnv
from marl.envs.adapters.gymnasium_env import GymnasiumAdapter
from marl.envs.adapters.pettingzoo_env import ParallelAdapter, TurnAdapter
from marl.envs.adapters.rllib_env import RLlibAdapter
from marl.envs.adapters.rllib_wrappers import Ungrouped, WrappedZooAdapter
from marl.envs.adapters.smac_like import PyMARLAdapter, SharedObservationAdapter
from marl.envs.adapters.wrappers import classes_from, layers, overrides
from marl.envs.hosting.remote import class_names
from marl.envs.specs.options import EnvOptions
from marl.errors import ConfigError

# A wrapper that overrides any of these methods cannot be unwrapped.
PLAYING = ("reset", "step", "get_observation_space", "get_action_space")


def adapt(env: UserEnv, options: EnvOptions) -> Adapter:
    """The adapter for this kind of env."""
    adapter = _adapter_for(env)
    adapter.time_limit, adapter.reset_options = options.time_limit, options.reset_options
    adapter.is_rllibs = isinstance(adapter, RLlibAdapter) or bool(adapter.wrappers)
    if isinstance(adapter, GymnasiumAdapter) and adapter.has_lists:
        adapter.max_agents = options.max_agents
    elif options.max_agents:
        raise ConfigError("max_agents only applies to envs whose spaces are lists. Remove it.")
    return adapter


def _adapter_for(env: UserEnv) -> Adapter:
    lineage, zoo = classes_from("ray.rllib", env), classes_from("pettingzoo", env)
    if "GroupAgentsWrapper" in lineage:
        # That wrapper sums rewards and raises once a member dies, so unwrap it and keep only its groups,
        # unless a subclass has changed how it plays.
        adapter = RLlibAdapter(Ungrouped(env)) if overrides(env, *PLAYING) else _adapter_for(env.env)
        adapter.groups, adapter.wrappers = env.groups, [env, *adapter.wrappers]
        if isinstance(adapter, RLlibAdapter):
            adapter.wrapper = env
        return adapter
    if lineage & {"ParallelPettingZooEnv", "PettingZooEnv"}:
        inside = layers(env)[1]
        if overrides(env, *PLAYING):
            return WrappedZooAdapter(env, inside)
        adapter = _adapter_for(inside)
        adapter.wrappers = [env]
        return adapter
    if "ParallelEnv" in zoo:
        return ParallelAdapter(env)
    if "AECEnv" in zoo:
        together = (getattr(env, "metadata", None) or {}).get("is_parallelizable")
        return ParallelAdapter(aec_to_parallel(env)) if together else TurnAdapter(env)
    if "MultiAgentEnv" in lineage or _wraps_rllib(env):
        return RLlibAdapter(env)
    # Recognise old gym envs by their attributes, since that package is optional.
    gym_like = all(hasattr(env, name) for name in ("reset", "step", "action_space"))
    if gym_like and callable(env.action_space) and hasattr(env, "possible_agents"):
        return ParallelAdapter(env)  # PettingZoo's API without its classes, as in pogema
    if gym_like and hasattr(env, "share_observation_space"):
        return SharedObservationAdapter(env)
    if _is_pymarls(env, gym_like):
        return PyMARLAdapter(env)
    if gym_like and "VectorEnv" not in classes_from("gymnasium", env):
        return GymnasiumAdapter(env)
    kind = class_names(env)[0].rpartition(".")[2]
    raise ConfigError(
        f"The env's creator returned a {kind}. It must be a PettingZoo env, an RLlib "
        "MultiAgentEnv, a Gymnasium or gym Env with an `action_space`, a PyMARL env with `get_env_info` and "
        "`get_obs`, or a marl.envs.BatchedEnv."
    )


def _is_pymarls(env: UserEnv, gym_like: bool) -> bool:
    """Whether the env has PyMARL's API. One that could be a gym env must also have PyMARL's base class."""
    if not all(hasattr(env, name) for name in ("reset", "step", "get_env_info", "get_obs")):
        return False
    is_gyms = classes_from("gym", env) or classes_from("gymnasium", env)
    return not gym_like or (not is_gyms and any(name.endswith(".MultiAgentEnv") for name in class_names(env)))


def _wraps_rllib(env: UserEnv) -> bool:
    """Whether this wraps a MultiAgentEnv. A wrapper with spaces of its own does not count."""
    core: UserEnv = getattr(env, "unwrapped", None)
    return "MultiAgentEnv" in classes_from("ray.rllib", core) and env.action_space is core.action_space
