"""Translates settings that are written in the keys of Ray 1.x."""

import reprlib
from collections.abc import Iterator, Mapping

from marl.config.old_keys import COUNTERPARTS, OLD_STOPS, SECTIONS, UNMATCHED, needs_translation
from marl.config.old_values import CONVERSIONS, Context
from marl.config.settings import Evaluation
from marl.errors import nearest
from marl.schema.section import CLOSE_SPELLING, Keys, Section, Values

SCHEDULES = ("lr_schedule", "entropy_coeff_schedule")  # as in Ray 1.x, one replaces the constant beside it
FIXED_MIXERS = {"vdn": "vdn", "dqn": None}


def translate(
    values: Mapping[str, object], algorithm: str, kind: type[Section], below: Values, prefix: str = ""
) -> tuple[Values, dict[str, Keys]]:
    """`values` with old keys replaced, and the refusals of those that cannot be. Other keys pass unchecked.

    `below` has the settings so far, of which an old key may change a part.
    """
    old = {key: values[key] for key in values if needs_translation(key, kind)}
    new: Values = {key: value for key, value in values.items() if key not in old}
    problems: dict[str, Keys] = {}
    so_far = {
        key: each.default if below.get(key) is None else below[key] for key, each in kind.fields().items()
    }
    context = Context(algorithm, values, so_far)
    sources: dict[str, str] = {}  # the old key that gave each setting
    for keys, value in _entries(old):
        name = ".".join(keys)
        try:
            changes = _convert(name, value, context, prefix)
            _refuse_clash(name, changes, new, sources)
        except ValueError as error:
            problems[str(error)] = keys
            continue
        for setting, converted in changes.items():
            outer, _, inner = setting.partition(".")
            new[outer] = {**new.get(outer, {}), inner: converted} if inner else converted
            sources[setting] = name
    if isinstance(stop := values.get("stop"), Mapping):
        renamed = {OLD_STOPS.get(key, key): value for key, value in stop.items()}
        new["stop"] = renamed if len(renamed) == len(stop) else stop  # with both names, the old is refused
    if "evaluation_config" in so_far and isinstance(evaluation := values.get("evaluation_config"), Mapping):
        new["evaluation_config"], refused = translate(
            evaluation, algorithm, Evaluation, {}, "evaluation_config."
        )
        problems |= {text: ("evaluation_config", *keys) for text, keys in refused.items()}
    return new, problems


def _entries(old: Mapping[str, object]) -> Iterator[tuple[Keys, object]]:
    for key, value in old.items():
        if key in SECTIONS and isinstance(value, Mapping):
            yield from (((key, str(inner)), item) for inner, item in value.items())
        else:
            yield (key,), value


def _convert(name: str, value: object, context: Context, prefix: str) -> Values:
    """The settings that one old key gives, by dotted key. Raises a ValueError with the whole message."""
    refusal = f"{prefix + name!r} is not a setting that marl honours here"
    with_value = f"{refusal}, with the value {reprlib.repr(value)}."
    if name == "mixer":
        if context.algorithm not in FIXED_MIXERS or value != FIXED_MIXERS[context.algorithm]:
            raise ValueError(f"{with_value} The algorithm qmix takes any mixer.")
        return {}
    if name in SECTIONS:
        raise ValueError(f"{with_value} It should be a mapping of keys to values.")
    if name in UNMATCHED:
        hint, taken = UNMATCHED[name]
        if value in taken:
            return {}
        raise ValueError(f"{refusal}, unless it is {taken[0]!r}. {hint}" if taken else f"{refusal}. {hint}")
    if name not in COUNTERPARTS:  # in a section
        section, _, key = name.partition(".")
        siblings = [each.partition(".")[2] for each in COUNTERPARTS if each.startswith(f"{section}.")]
        raise ValueError(f"{refusal}.{nearest(key, siblings, CLOSE_SPELLING)}")
    try:
        changes = CONVERSIONS[name](value, context) if name in CONVERSIONS else {COUNTERPARTS[name]: value}
    except ValueError as error:
        raise ValueError(f"{with_value} {error}") from None
    if any(setting.partition(".")[0] not in context.below for setting in changes):
        reason = "Evaluation shares it with training" if prefix else f"It is not for {context.algorithm}"
        raise ValueError(f"{refusal}. {reason}.")
    return changes


def _refuse_clash(name: str, changes: Values, values: Values, sources: Mapping[str, str]) -> None:
    """Raises a ValueError if `values` gives one of these settings another value."""
    for setting, converted in changes.items():
        section, _, key = setting.rpartition(".")
        holder = values.get(section, {}) if section else values
        if not isinstance(holder, Mapping):
            raise ValueError(f"{name} cannot be merged into this {section}; give it there.")
        if name not in SCHEDULES and holder.get(key, converted) != converted:
            raise ValueError(f"{name} and {sources.get(setting, setting)} are one setting; give it once.")
