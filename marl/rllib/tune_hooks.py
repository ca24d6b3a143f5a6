"""What Tune learns of marl: its algorithms' names, and how to start Ray for them.

This is imported as soon as Tune is, perhaps in the middle of RLlib's own import, so the rest is put off.
"""

from importlib import import_module
from itertools import islice

from ray.tune.registry import get_trainable_cls, register_trainable

from marl.cluster import compat
from marl.errors import Refused

# "PPO" and "DQN" stay RLlib's.
NAMES = {name: name for name in ("QMIX", "VDN", "MAPPO", "MASAC")} | {
    f"marl.{name}": name for name in ("QMIX", "VDN", "DQN", "PPO", "MAPPO", "MASAC")
}
MOST_CHECKED = 100  # of a grid's combinations; Tune has later ones checked as it comes to them


def install() -> None:
    """Has Tune ask marl about unknown names, and before it starts Ray."""
    compat.hook_into_tune(_register, _prepare)


def _register(name: str) -> bool:
    """Whether the name is ours. Not done once for all: the registry ends with its Ray."""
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
