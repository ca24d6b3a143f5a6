"""What the libraries' wrappers hold, and what a user's subclass of one has changed."""

from typing import Any

from marl.envs.hosting.remote import call_beside, class_names

# Where each keeps the env that it wraps.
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
    """The names of the package's classes among its bases. Names, since the package may not be loaded here."""
    return {name.rpartition(".")[2] for name in class_names(env) if name.startswith(f"{package}.")}


def layers(env: Any) -> list[Any]:
    """The env and then those inside its wrappers, from the outside in."""
    kinds = {kind for library in LIBRARIES for kind in classes_from(library, env)}
    inside = next((getattr(env, name, None) for kind, name in INSIDE.items() if kind in kinds), None)
    return [env] if inside is None else [env, *layers(inside)]


def overrides(wrapper: object, *names: str) -> bool:
    """Whether any of these methods of a library's wrapper is the user's own."""
    ours = tuple(f"{library}." for library in LIBRARIES)
    modules = (call_beside(wrapper, "defining_module", wrapper, name) for name in names)
    return any(module is not None and not module.startswith(ours) for module in modules)
