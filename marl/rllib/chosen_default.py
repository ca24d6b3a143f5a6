"""A config's attributes whose defaults depend on other settings."""

from collections.abc import Mapping
from typing import ClassVar, Protocol

from marl.cluster.compat import is_search_space
from marl.config.settings import Settings
from marl.schema.section import Values

RLLIBS_BATCH_SIZE = 32
# The settings on which other defaults depend.
DECIDING = ("self_play", "recurrent", "n_step", "tau", "target_network_update_freq", "sampling", "env_python")


class Config(Protocol):
    """An object with an attribute for each of its settings."""

    settings_class: ClassVar[type[Settings]]


class ChosenDefault:
    """Holds None until a value is given, but reads as its default, so that code can compute with it."""

    def __init__(self, held_as: str = "") -> None:
        self.held_as = held_as

    def __set_name__(self, owner: type, key: str) -> None:
        self._key, self.held_as = key, self.held_as or key

    def __get__(self, config: Config | None, owner: type) -> object:
        if config is None:
            return self
        if self.held_as not in vars(config):
            raise AttributeError(f"{owner.__name__} has no {self._key}.")
        if (value := vars(config)[self.held_as]) is not None:
            return value
        return config.settings_class.model_construct(**given_values(config)).chosen_defaults().get(self._key)

    def __set__(self, config: Config, value: object) -> None:
        vars(config)[self.held_as] = value


def given_values(config: Config) -> Values:
    """Its settings, with None for the defaults that are left to be chosen."""
    values = {}
    for key in config.settings_class.fields():
        attribute = getattr(type(config), key, None)
        if isinstance(attribute, ChosenDefault):
            values[key] = vars(config)[attribute.held_as]
        else:
            values[key] = getattr(config, key)
    return values


def values_in_use(config: Config, held: Mapping[str, object]) -> Values:
    """For each key of RLlib's dict `held` that is left open there, the value that training would use.

    Population-based training scales what it finds in that dict. None stands for a value that is searched.
    """
    given, shown = given_values(config), {}
    is_searched = any(map(is_search_space, (given.get(key) for key in DECIDING)))
    for key, value in given.items():
        name = key.removesuffix("_")  # `lambda`
        if value is None and name in held and isinstance(getattr(type(config), key, None), ChosenDefault):
            shown[name] = None if is_searched else getattr(config, key)
    # RLlib holds the batch size under a private key, and under the older name a default that is not used.
    size, is_alone = given["train_batch_size_per_learner"], given["num_learners"] in (0, 1)
    shown["train_batch_size_per_learner"] = size if isinstance(size, int) else None
    if held["train_batch_size"] == RLLIBS_BATCH_SIZE:
        shown["train_batch_size"] = shown["train_batch_size_per_learner"] if is_alone else None
    return shown


def without_shown(whole: Values) -> Values:
    """A config's dict, less the `values_in_use` that nobody has changed. The others count as given."""
    values = dict(whole)
    for key, shown in values.pop("_shown", {}).items():
        if key in values and values[key] != shown:
            values["_searched"] = [*values.get("_searched", ()), key]
        elif key.startswith("train_batch_size"):
            values.pop(key, None)
        else:
            values[key] = None
    return values
