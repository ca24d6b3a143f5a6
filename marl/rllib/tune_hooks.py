"""What Tune learns of marl: its algorithms' names, and how to start Ray for them.

This is imported as soon as Tune is, perhaps in the middle of RLlib's own import, so the rest is put off.
"""

import itertools
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

from ray.tune import registry
from ray.tune import tune as entry_points
from ray.tune.search import sample, variant_generator

from marl.errors import Refused

# "PPO" and "DQN" stay RLlib's.
NAMES = {name: name for name in ("QMIX", "VDN", "MAPPO")} | {
    f"marl.{name}": name for name in ("QMIX", "VDN", "DQN", "PPO", "MAPPO")
}
MOST_CHECKED = 100  # of a grid's combinations; Tune has later ones checked as it comes to them


def install() -> None:
    """Wraps the two functions of Tune's that look up an unknown name and that start Ray."""
    registry._has_rllib_trainable = partial(_look_up, registry._has_rllib_trainable)
    entry_points._ray_auto_init = partial(_start_ray, entry_points._ray_auto_init)


def _look_up(among_rllibs: Callable[[str], bool], name: str) -> bool:
    """Only for a name that nobody has registered. Not done once for all: the registry ends with its Ray."""
    if name not in NAMES:
        return among_rllibs(name)
    registry.register_trainable(name, getattr(import_module("marl.algorithms"), NAMES[name]))
    return True


def _start_ray(tunes_own: Callable[..., None], entrypoint: str) -> None:
    """Tune does this first, and passes nothing on. Wrapping `run` would miss those who have imported it."""
    arguments = sys._getframe(1).f_locals
    if "experiments" in arguments:  # run_experiments
        given = arguments["experiments"]
        specs = given.values() if isinstance(given, dict) else _listed(given)
    else:
        shared = {key: arguments[key] for key in ("config", "stop")}
        specs = [
            each if isinstance(each, entry_points.Experiment) else {"run": each, **shared}
            for each in _listed(arguments["run_or_experiment"])
        ]
    for spec in specs:
        spec = spec.spec if isinstance(spec, entry_points.Experiment) else spec
        _prepare(spec, has_searcher=arguments.get("search_alg") is not None)
    tunes_own(entrypoint)


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given] if given else []


def _prepare(spec: Mapping[str, Any], has_searcher: bool) -> None:
    """For one of our algorithms: refuses what no trial could run, and then starts our Ray."""
    trainable: Any = spec.get("run")
    if isinstance(trainable, str) and (trainable in NAMES or registry._has_trainable(trainable)):
        trainable = registry.get_trainable_cls(trainable)
    if hasattr(trainable, "prepare_tune"):
        config = spec.get("config") or {}
        space = config if isinstance(config, dict) else config.to_dict()
        if space and not has_searcher:  # a resumed experiment needs no config, and a searcher adds to it
            _check_all(trainable, _trials(space))
        trainable.prepare_tune(space, spec.get("stop"))
    elif hasattr(trainable, "marl_settings"):  # one of RLlib's own, from stock_config
        from marl.cluster import startup

        settings = trainable.marl_settings
        startup.connect(settings.get("address"), settings.get("simulated_gpus", 0), trainable.folders)


def _trials(space: dict[str, Any]) -> list[dict[str, Any]]:
    """A config for each point of the grid. None with `sample_from`, whose functions may count their calls."""
    _, drawn, _ = variant_generator.parse_spec_vars(space)
    if any(isinstance(domain, sample.Function) for _, domain in drawn):
        return []
    # With a generator of its own, so that the user's seeded draws stay the same.
    variants = variant_generator.generate_variants(space, random_state=0)
    return [config for _, config in itertools.islice(variants, MOST_CHECKED)]


def _check_all(algorithm: Any, trials: list[dict[str, Any]]) -> None:
    problems: dict[str, tuple[str, ...]] = {}
    for config in trials:
        try:
            algorithm.get_default_config().update_from_dict(config).validate()
        except Refused as error:
            problems |= error.problems
    if problems:
        raise Refused(problems)
