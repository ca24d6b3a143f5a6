"""Making an RLlib Algorithm from its parts."""

import re
import sys
import types
from collections.abc import Callable
from typing import Any

from marl.algorithms.module import GroupModule
from marl.algorithms.nn.actors import QActor
from marl.algorithms.objectives.base import Objective
from marl.algorithms.parts import BUILT_IN
from marl.algorithms.restoring import ACTORS
from marl.algorithms.rl_module import GroupRLModule
from marl.config.algorithm_settings import SETTINGS, QSettings
from marl.config.own_code import registered_algorithms
from marl.config.settings import Settings
from marl.errors import ConfigError
from marl.learning.learner import TeamLearner
from marl.learning.parts import Parts
from marl.rllib.algorithm import TeamAlgorithm
from marl.rllib.config import TeamConfig
from marl.sampling.acting import Policy


def register_algorithm(
    name: str,
    *,
    based_on: str | type[TeamAlgorithm] | None = None,
    settings: type[Settings] | None = None,
    actor: str | type[Policy] | None = None,
    objective: Callable[..., Objective] | None = None,
    learner: type[TeamLearner] | None = None,
    description: str = "",
) -> type[TeamAlgorithm]:
    """Makes a new algorithm, which an experiment file names as `module:name`.

    Args:
        name: Letters, digits and underscores.
        based_on: An algorithm, or the name of a built-in one, that supplies the parts that are not given.
        settings: The class of its settings.
        actor: `"q"`, `"stochastic"`, `"soft"`, or your own subclass of `Policy`. The first three load
            without your code.
        objective: Makes the loss and its networks, as `objective(actor, group, settings)`.
        learner: The class that schedules the updates.
        description: The new class's docstring.

    Returns:
        A subclass of RLlib's `Algorithm`.
    """
    module = sys._getframe(1).f_globals["__name__"]
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name)):
        raise ConfigError(f"An algorithm's name is letters, digits and _, such as 'happo'; not {name!r}.")
    if name.lower() in SETTINGS and not module.startswith("marl."):
        raise ConfigError(f"{name!r} is one of marl's own algorithms. Choose another name.")
    if isinstance(actor, str):
        actor = ACTORS.get(actor, actor)
    given: dict[str, Any] = {"settings": settings, "actor": actor, "objective": objective, "learner": learner}
    inherited = _parts_of(based_on)._asdict() if based_on else {"module": GroupModule}
    chosen = inherited | {key: part for key, part in given.items() if part is not None}
    if missing := [key for key in given if key not in chosen]:
        raise ConfigError(f"register_algorithm({name!r}) needs `based_on`, or else {', '.join(missing)}.")
    _check(parts := Parts(**chosen))

    title = name.upper()
    config_body: dict[str, object] = {
        "parts": parts,
        "settings_class": parts.settings,
        "module_class": GroupRLModule,
    }
    config_body |= {"__module__": module, "__doc__": f"{title}'s AlgorithmConfig."}
    config = type(f"{title}Config", (TeamConfig,), config_body)
    body = {"__module__": module, "__doc__": description or f"The algorithm {name}."}
    keywords = {"name": name, "config": config}
    algorithm = types.new_class(title, (TeamAlgorithm,), keywords, lambda namespace: namespace.update(body))
    registered_algorithms[f"{module}:{name}"] = algorithm
    return algorithm


def _parts_of(based_on: object) -> Parts:
    if isinstance(based_on, str) and based_on.lower() in SETTINGS:
        return BUILT_IN[based_on.lower()]
    if not (isinstance(based_on, type) and issubclass(based_on, TeamAlgorithm)):
        raise ConfigError(f"based_on is an algorithm, or one of {', '.join(SETTINGS)}; not {based_on!r}.")
    return based_on.config_class.parts


def _check(parts: Parts) -> None:
    if not (isinstance(parts.actor, type) and issubclass(parts.actor, Policy)):
        raise ConfigError(
            f"actor is one of {', '.join(ACTORS)}, or a subclass of marl.algorithms.parts.Policy; not "
            f"{parts.actor!r}. A network that only reads observations goes in model_config.encoder."
        )
    base = getattr(parts.objective, "actor_class", Policy)
    if parts.actor not in ACTORS.values() and not issubclass(parts.actor, base):
        raise ConfigError(
            f"{parts.objective.__name__} trains a subclass of {base.__name__}, which "
            f"{parts.actor.__name__} is not. Extend that class, or give an objective of your own."
        )
    if not (isinstance(parts.learner, type) and issubclass(parts.learner, TeamLearner)):
        raise ConfigError(
            f"learner must extend OnPolicyLearner or OffPolicyLearner, but is {parts.learner!r}."
        )
    if not callable(parts.objective):
        raise ConfigError(f"objective must be a class or a function, but is {parts.objective!r}.")
    for needed in (parts.learner.settings_base, QSettings if issubclass(parts.actor, QActor) else Settings):
        if not (isinstance(parts.settings, type) and issubclass(parts.settings, needed)):
            raise ConfigError(f"With this learner and actor, settings must extend {needed.__name__}.")
