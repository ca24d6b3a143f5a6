"""Reading settings that are written in older RLlib's keys."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from marl.config.old_keys import COUNTERPARTS, SECTIONS, UNMATCHED, is_old
from marl.config.old_values import CONVERSIONS, Context
from marl.config.settings import Evaluation
from marl.errors import nearest
from marl.schema.section import CLOSE_SPELLING, Section, Values
from marl.schema.yaml_text import Keys

SCHEDULES = ("lr_schedule", "entropy_coeff_schedule")  # as in Ray 1.x, one replaces the constant beside it
FIXED_MIXERS = {"vdn": "vdn", "dqn": None}


class Translation(NamedTuple):
    """Settings in marl's keys, the old keys that could not be taken, and why not."""

    values: Values
    refused: Values
    problems: dict[str, Keys]


def translate(
    values: Mapping[str, object], algorithm: str, kind: type[Section], below: Values, prefix: str = ""
) -> Translation:
    """`values` with old keys replaced. Others pass unchecked. `below` are the settings that they go over."""
    fields = kind.fields()
    old = {key: values[key] for key in values if key not in fields and (is_old(key) or key == "mixer")}
    result = Translation({key: value for key, value in values.items() if key not in old}, {}, {})
    context = Context(algorithm, values, {key: below.get(key, fields[key].default) for key in fields})
    sources: dict[str, str] = {}  # the old key that gave each setting
    for keys, value in _entries(old):
        name = ".".join(keys)
        try:
            changes = _convert(name, value, context, prefix)
        except ValueError as error:
            problem = str(error)
        else:
            problem = _clash(name, changes, result.values, sources)
        if problem:
            result.problems[problem] = keys
            _put(result.refused, keys, value)
            continue
        for setting, converted in changes.items():
            _put(result.values, tuple(setting.split(".")), converted)
            sources[setting] = name
    if "evaluation_config" in fields and isinstance(evaluation := values.get("evaluation_config"), Mapping):
        inner = translate(evaluation, algorithm, Evaluation, {}, "evaluation_config.")
        result.values["evaluation_config"] = inner.values
        result.problems.update({text: ("evaluation_config", *keys) for text, keys in inner.problems.items()})
        if inner.refused:
            result.refused["evaluation_config"] = inner.refused
    return result


def _entries(old: Mapping[str, object]) -> Iterator[tuple[Keys, object]]:
    for key, value in old.items():
        if key in SECTIONS and isinstance(value, Mapping):
            yield from (((key, str(inner)), item) for inner, item in value.items())
        else:
            yield (key,), value


def _convert(name: str, value: object, context: Context, prefix: str) -> Values:
    """Raises a ValueError with the whole refusal."""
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


def _clash(name: str, changes: Values, values: Values, sources: Mapping[str, str]) -> str:
    """The refusal, if `values` gives one of the settings otherwise."""
    for setting, converted in changes.items():
        section, _, key = setting.rpartition(".")
        holder = values.get(section, {}) if section else values
        if not isinstance(holder, Mapping):
            return f"{name} cannot be laid over this {section}; give it there."
        if name not in SCHEDULES and holder.get(key, converted) != converted:
            return f"{name} and {sources.get(setting, setting)} are one setting; give it once."
    return ""


def _put(values: Values, keys: Keys, value: object) -> None:
    """A mapping on the way is copied, since it is the caller's."""
    first, *inner = keys
    values[first] = {**values.get(first, {}), inner[0]: value} if inner else value
