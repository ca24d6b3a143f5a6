"""A config's attributes whose defaults depend on other settings, or on the run."""

from typing import ClassVar, Protocol

from marl.config.settings import Settings
from marl.schema.section import Values


class Config(Protocol):
    """An object with an attribute for each of its settings."""

    settings_class: ClassVar[type[Settings]]


class ChosenDefault:
    """Holds None until a value is given, but reads as its first default, so that code can compute with it."""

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
