"""Finding out whether an env reads the options that a curriculum gives it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from marl.envs.hosting.remote import call_beside
from marl.errors import ConfigError

TRIES = 8  # resets of a stage, since an option may be read only now and then
FEWEST_RESETS = 4  # by which an env that keeps its options must have read one
T = TypeVar("T")
Options = Mapping[str, object]
Heard = tuple[list[Hashable], bool]  # the keys that have been read, and whether the env keeps the options


class Listener:
    """Notes which options one env reads, in whichever process that is."""

    def __init__(self, env: object) -> None:
        self._watch: Any = call_beside(env, "OptionsWatch")
        self._options: Options | None = None
        self._resets = 0

    def around(self, reset: Callable[..., T]) -> Callable[..., T]:
        """The env's `reset`, with its options watched."""
        return partial(self._watch.call, reset)

    def heard(self) -> Heard:
        """What it has noted so far."""
        return self._watch.heard()

    def is_satisfied(self, options: Options | None) -> bool:
        """Before each later reset: whether any has been read. Refuses a new stage after one with none."""
        if self.heard()[0]:
            return True
        if self._options and options != self._options and self._resets >= FEWEST_RESETS:
            raise _refusal(list(self._options))
        self._resets = self._resets + 1 if options == self._options else 1
        self._options = options
        return False


def check_options(stages: Sequence[Options], reset: Callable[[Options, int], Heard]) -> None:
    """Refuses an option that `reset` reads in no stage, unless the env keeps it for later."""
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
        "that would change nothing. Read it there, and see that every wrapper passes `options` on; or leave "
        "it out of the curriculum. If it is read in a way that marl cannot see, set check_curriculum=false."
    )
