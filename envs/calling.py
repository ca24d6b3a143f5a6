"""Calling an env's class or function with its `env_config`."""

import copy
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from marl.errors import ConfigError, nearest

logger = logging.getLogger("marl")
T = TypeVar("T")
# Names of a parameter that takes the whole config dict, by RLlib's convention.
RLLIB_NAMES = ("config", "env_config", "env_context", "cfg", "_")
LIKELY_NAMES = re.compile(r".*(config|conf|cfg|context|ctx|args|params|options|settings)|c")


def call_class(kind: type, config: Mapping[str, object]) -> object:
    """Builds the env for `env=SomeClass`, preferring RLlib's convention of a single config argument."""
    first = next(iter(inspect.signature(kind).parameters), "")
    return kind(config) if first in RLLIB_NAMES else call_with_config(kind, config)


def call_with_config(target: Callable[..., object], config: Mapping[str, object]) -> object:
    """Calls `target(**config)`, or `target(config)` if its first parameter is named like a config."""
    signature = inspect.signature(target)
    parameters = signature.parameters
    first = next(iter(parameters), "")
    takes_one = bool(first) and parameters[first].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    try:
        signature.bind(**config)
    except TypeError as error:
        asks_for_whole = takes_one and (first in RLLIB_NAMES or LIKELY_NAMES.fullmatch(first))
        if asks_for_whole and _fits_whole(signature, config):
            return target(config)
        unknown = next((key for key in config if key not in parameters), "")
        raise ConfigError(
            f"env_config does not fit {getattr(target, '__name__', target)}({', '.join(parameters)}): "
            f"{error}.{nearest(str(unknown), parameters)}"
        ) from None
    if not (takes_one and first in RLLIB_NAMES and first not in config):
        return target(**config)
    if config.keys() - parameters.keys():
        logger.warning(
            f"env_config is passed as **kwargs, not as the env's `{first}`. To pass it as one dict, register "
            "the env: marl.register_env(name, creator)."
        )
    try:
        return target(**config)
    except (AttributeError, TypeError) as error:
        # `config=None` may select the env's own defaults, so pass an empty dict only if None fails.
        if config or parameters[first].default is not None or "'NoneType' object" not in str(error):
            raise
    return target(config)


def reset_with(
    options: Mapping[str, object] | None, reset: Callable[..., T], *arguments: object, **keywords: object
) -> T:
    """Calls an env's `reset`, passing a copy of the curriculum's `options` if there are any."""
    if options is None:
        return reset(*arguments, **keywords)
    try:
        return reset(*arguments, **keywords, options=copy.deepcopy(options))
    except TypeError as error:
        if "unexpected keyword argument 'options'" not in str(error):
            raise
        raise ConfigError(f"curriculum: the env's reset() must take `options`, but {error}.") from None


def _fits_whole(signature: inspect.Signature, config: Mapping[str, object]) -> bool:
    """Whether `config` can be passed as the only argument. If a key names a parameter, it is keywords."""
    try:
        signature.bind(config)
    except TypeError:
        return False
    return signature.parameters.keys().isdisjoint(config)
