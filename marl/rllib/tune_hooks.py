"""Hooks that give Tune marl's algorithms by name, start Ray for them, and keep secrets out of its logs.

This is imported as soon as Tune is, perhaps in the middle of RLlib's own import, so it imports little.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from itertools import islice
from typing import Any
from unittest import mock

from ray.tune.experiment import Trial
from ray.tune.experimental.output import ProgressReporter
from ray.tune.logger import LoggerCallback
from ray.tune.registry import get_trainable_cls, register_trainable

from marl.cluster import compat
from marl.errors import Refused
from marl.schema.secret_store import hidden
from marl.schema.secrets import secrets_of

# "PPO", "DQN" and "BC" stay RLlib's.
NAMES = {name: name for name in ("QMIX", "VDN", "MAPPO", "MASAC")} | {
    f"marl.{name}": name for name in ("QMIX", "VDN", "DQN", "PPO", "MAPPO", "MASAC", "BC")
}
MOST_CHECKED = 100  # of a grid's combinations; Tune has later ones checked as it comes to them


def install() -> None:
    """Has Tune ask marl about unknown names, and before it starts Ray. Its output gets no secrets."""
    compat.hook_into_tune(_register, _prepare)
    logging = [(LoggerCallback, f"on_trial_{event}") for event in ("start", "result", "complete", "error")]
    for kind, name in [*logging, (ProgressReporter, "on_trial_start")]:
        setattr(kind, name, _without_secrets(getattr(kind, name)))


def _without_secrets(method: Callable[..., None]) -> Callable[..., None]:
    """Wraps a logger's method so that it sees placeholders for a trial's secrets. Tune has no such hook."""

    @wraps(method)
    def log(self: object, iteration: int, trials: list[Trial], trial: Trial, *more: Any, **info: Any) -> None:
        with ExitStack() as undo:
            if isinstance(trial, Trial) and secrets_of(trial.config) and _is_ours(trial):
                # Tune joins the keys of searched values with slashes.
                searched = {key.replace("/", "."): each for key, each in trial.evaluated_params.items()}
                shown = dict(zip(trial.evaluated_params, hidden(searched).values(), strict=True))
                undo.enter_context(
                    mock.patch.multiple(trial, config=hidden(trial.config), evaluated_params=shown)
                )
            method(self, iteration, trials, trial, *more, **info)

    return log


def _is_ours(trial: Trial) -> bool:
    """Whether the trial's algorithm can resolve placeholders in its stored config. RLlib's own cannot."""
    trainable = trial.get_trainable_cls()
    return hasattr(trainable, "prepare_tune") and not hasattr(trainable, "marl_settings")


def _register(name: str) -> bool:
    """Registers the name if it is marl's. This is done on demand, since the registry ends with its Ray."""
    if name in NAMES:
        register_trainable(name, getattr(import_module("marl.algorithms"), NAMES[name]))
    return name in NAMES


def _prepare(experiment: compat.TuneDict, has_searcher: bool) -> None:
    """For one of our algorithms: refuses what no trial could run, and then starts our Ray."""
    trainable = experiment.get("run", "")
    if isinstance(trainable, str) and (trainable in NAMES or compat.is_registered_trainable(trainable)):
        trainable = get_trainable_cls(trainable)
    if not hasattr(trainable, "prepare_tune"):
        return
    config = experiment.get("config") or {}
    space = config if isinstance(config, dict) else config.to_dict()
    if "env" in experiment:  # Tune will move it into the config
        space = {**space, "env": experiment["env"]}
    problems: dict[str, tuple[str, ...]] = {}
    # A resumed experiment needs no config, a searcher adds to it, and RLlib checks its own algorithms'.
    if space and not has_searcher and not hasattr(trainable, "marl_settings"):
        for trial in islice(compat.trial_configs(space), MOST_CHECKED):
            try:
                trainable.get_default_config().update_from_dict(trial).validate()
            except Refused as error:
                problems |= error.problems
    if problems:
        raise Refused(problems)
    trainable.prepare_tune(space, experiment.get("stop"))
