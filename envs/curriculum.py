"""Checks that an env actually reads the `options` that a curriculum passes to its `reset`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from marl.envs.hosting.remote import call_beside
from marl.errors import ConfigError

TRIES = 8  # resets per stage, since an option may be read only occasionally
FEWEST_RESETS = 4  # an env that stores its options must read one within this many resets
T = TypeVar("T")
Options = Mapping[str, object]
Heard = tuple[list[Hashable], bool]  # the keys read so far, and whether the env stores the options


class Listener:
    """Records which reset options an env reads, even if the env runs in another process."""

    def __init__(self, env: object) -> None:
        self._watch: Any = call_beside(env, "OptionsWatch")
        self._options: Options | None = None
        self._resets = 0

    def around(self, reset: Callable[..., T]) -> Callable[..., T]:
        """Wraps the env's `reset`, so that reads of its options are recorded."""
        return partial(self._watch.call, reset)

    def heard(self) -> Heard:
        """The option keys read so far, and whether the env has stored the options for later."""
        return self._watch.heard()

    def is_satisfied(self, options: Options | None) -> bool:
        """Whether the env has read any option. Raises if a whole stage has passed with none read."""
        if self.heard()[0]:
            return True
        if self._options and options != self._options and self._resets >= FEWEST_RESETS:
            raise _refusal(list(self._options))
        self._resets = self._resets + 1 if options == self._options else 1
        self._options = options
        return False


def check_options(stages: Sequence[Options], reset: Callable[[Options, int], Heard]) -> None:
    """Raises ConfigError for an option that `reset` never reads in any stage, and does not store either."""
    unread = dict.fromkeys(key for options in stages for key in options)
    for seed in range(TRIES):
        for options in stages:
            if not unread.keys().isdisjoint(options):
                read, is_kept = reset(options, seed)
                unread = {key: None for key in unread if not (key in read or (is_kept and key in options))}
    if unread:
        raise _refusal(list(unread))


def _refusal(keys: list[str]) -> ConfigError:
    return ConfigError(
        f"curriculum: the env never reads {', '.join(map(repr, keys))} from the `options` of its reset(), so "
        "it would have no effect. Read it there, and check that every wrapper forwards `options`; or leave "
        "it out of the curriculum. If it is read in a way that marl cannot see, set check_curriculum=false."
    )
