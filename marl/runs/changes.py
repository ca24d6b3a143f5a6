"""What differs between two sets of settings, as a `resumed` event lists it."""

import json
from collections.abc import Mapping
from typing import Any, TypedDict

LONGEST_VALUE = 80  # in a message; the event's `changes` has it whole


class Change(TypedDict, total=False):
    """One setting's values. A side on which it was not set is left out."""

    old: object
    new: object


Changes = dict[str, Change]  # by dotted key


def changes_between(old: Mapping[Any, object], new: Mapping[Any, object], prefix: str = "") -> Changes:
    """The innermost keys whose values differ."""
    found = Changes()
    for key in {**old, **new}:
        then, now = old.get(key, {}), new.get(key, {})
        if isinstance(then, Mapping) and isinstance(now, Mapping):
            found |= changes_between(then, now, f"{prefix}{key}.")
        elif repr(then) != repr(now) and then != now:  # a NaN is no change, and nor is 1.0 for 1
            change = found[f"{prefix}{key}"] = Change()
            if key in old:
                change["old"] = then
            if key in new:
                change["new"] = now
    return found


def describe(changes: Changes) -> str:
    """The changes in a sentence."""
    parts = [f"{key} from {_text(each, 'old')} to {_text(each, 'new')}" for key, each in changes.items()]
    return f"Changed {'; '.join(parts)}."


def _text(change: Mapping[str, object], side: str) -> str:
    if side not in change:
        return "unset"
    text = value if isinstance(value := change[side], str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..."
