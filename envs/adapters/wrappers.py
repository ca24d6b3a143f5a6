"""Looks inside env wrappers, and detects which of their methods a user's subclass overrides."""

from typing import Any

from marl.envs.hosting.remote import call_beside, class_names

# By wrapper class: the attribute that holds the wrapped env.
INSIDE = {
    "Wrapper": "env",
    "ParallelPettingZooEnv": "par_env",
    "PettingZooEnv": "env",
    "GroupAgentsWrapper": "env",
    "BaseWrapper": "env",
    "BaseParallelWrapper": "env",
    "aec_to_parallel_wrapper": "aec_env",
    "turn_based_aec_to_parallel_wrapper": "aec_env",
    "parallel_to_aec_wrapper": "env",
}
LIBRARIES = ("gym", "gymnasium", "pettingzoo", "ray.rllib.env")


def classes_from(package: str, env: object) -> set[str]:
    """The names of the env's base classes from `package`. Uses names, as the package may not be imported."""
    return {name.rpartition(".")[2] for name in class_names(env) if name.startswith(f"{package}.")}


def layers(env: Any) -> list[Any]:
    """The env followed by each env that it wraps, outermost first."""
    kinds = {kind for library in LIBRARIES for kind in classes_from(library, env)}
    inside = next((getattr(env, name, None) for kind, name in INSIDE.items() if kind in kinds), None)
    return [env] if inside is None else [env, *layers(inside)]


def overrides(wrapper: object, *names: str) -> bool:
    """Whether user code overrides any of these methods of a library's wrapper."""
    ours = tuple(f"{library}." for library in LIBRARIES)
    modules = (call_beside(wrapper, "defining_module", wrapper, name) for name in names)
    return any(module is not None and not module.startswith(ours) for module in modules)
