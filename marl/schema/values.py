"""The kinds of value that settings take."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeGuard

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator

ScheduleValue = float | list[list[float]]  # a constant, or `[env steps, value]` points
MIXERS = ("qmix", "vdn")


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def is_number(value: object) -> TypeGuard[float]:
    """Whether it is a finite number, and not a bool."""
    return isinstance(value, int | float | np.number) and not isinstance(value, bool) and math.isfinite(value)


def _unquoted(value: object) -> object:
    """Reads a number in quotes, as pydantic does for its own number types."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _share(value: object) -> float:
    value = _unquoted(value)
    if not is_number(value) or value < 0:
        raise ValueError("a share is a number, 0 or more")
    if value > 1 and value != int(value):
        raise ValueError(
            f"a share above 1 must be whole, as it cannot span GPUs; use {int(value)} or {int(value) + 1}"
        )
    if 0 < value < 0.0001:
        raise ValueError("the smallest share is 0.0001")
    return math.floor(round(value * 10_000, 6)) / 10_000  # down, so that three thirds fit


def _word(value: object, *words: str) -> object:
    """The value, in lower case if that makes it one of `words`."""
    return value.lower() if isinstance(value, str) and value.lower() in words else value


def _switch_or_auto(value: object) -> object:
    if isinstance(value := _word(value, "auto"), bool) or value == "auto":
        return value
    raise ValueError("it must be true, false or auto")


def _device(value: object) -> str:
    value = value.lower() if isinstance(value, str) else value
    if not (isinstance(value, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", value)):
        raise ValueError("a device is auto, cpu or cuda:N")
    return "cuda:0" if value == "cuda" else value


def _schedule(value: object) -> ScheduleValue:
    value = _unquoted(value)
    points: Sequence[Any] = value if isinstance(value, list | tuple) else [[0, value]]
    pairs = all(isinstance(p, list | tuple) and len(p) == 2 and all(map(is_number, p)) for p in points)
    if not (points and pairs and all(level >= 0 for _, level in points)):
        raise ValueError("it is a number, 0 or more, or a schedule such as [[0, 1.0], [50000, 0.05]]")
    if any(first[0] > second[0] for first, second in itertools.pairwise(points)):
        raise ValueError("a schedule's env steps must rise, or repeat to make a jump")
    return [[int(step), float(level)] for step, level in points] if points is value else float(points[0][1])


def points_of(value: object) -> list[list[float]]:
    """The checked `[env steps, value]` points of a schedule or a constant."""
    schedule = _schedule(value)
    return schedule if isinstance(schedule, list) else [[0, schedule]]


def _chance_schedule(value: object) -> ScheduleValue:
    if max(level for _, level in points_of(value)) > 1:
        raise ValueError("a probability is at most 1")
    return _schedule(value)


def _count_schedule(value: object) -> int | list[list[int]]:
    points = points_of(value)
    if not all(level >= 1 and level == int(level) for _, level in points):
        raise ValueError("it is a whole number, 1 or more, or a schedule of such")
    whole = [[int(step), int(level)] for step, level in points]
    return whole if isinstance(value, list | tuple) else whole[0][1]


def _code(value: object) -> object:
    if not (callable(value) or (isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", value))):
        raise ValueError("code is named as module:callable")
    return value


def _digest(value: object) -> object:
    if not (isinstance(value, str) and re.fullmatch(r"sha256:[0-9a-f]{12,64}", value)):
        raise ValueError("it is sha256: and at least 12 hexadecimal digits, as the error message gave it")
    return value


def is_built_in_mixer(value: object) -> bool:
    """Whether a `mixer`, as it was typed, is one of marl's own, or none."""
    return _word(value, *MIXERS) in (None, *MIXERS)


def _mixer(value: object) -> object:
    if is_built_in_mixer(value):
        return _word(value, *MIXERS)
    try:
        return _code(value)
    except ValueError:
        raise ValueError("it is qmix, vdn, null, or your own as module:callable") from None


def switched(value: object) -> object:
    """A section's values, where `true` stands for its defaults and `false` for none."""
    if isinstance(value, bool):
        return {} if value else None
    return value


def listed(value: object) -> object:
    """A list, for which a single name or None may stand."""
    return [value] if isinstance(value, str) else [] if value is None else value


def _player(value: object) -> object:
    if _word(value, "random") == "random":
        return "random"
    if isinstance(value, Mapping) and value.keys() == {"script"}:
        return {"script": _code(value["script"])}
    if isinstance(value, Mapping) and {"policy"} <= value.keys() <= {"policy", "group"}:
        return {key: str(item) for key, item in value.items()}
    raise ValueError("it is random, {script: module:callable}, {policy: RUN} or {policy: RUN, group: NAME}")


def scheduled(schedule: ScheduleValue, env_steps: int) -> float:
    """A schedule's value: linear between its points, constant beyond them, and the later at a jump."""
    if not isinstance(schedule, list):
        return schedule
    before, level = schedule[0]
    for step, next_level in schedule:  # `np.interp` takes ten times as long, and this runs at every env step
        if env_steps < step:
            return (
                level
                if step == before
                else level + (next_level - level) * (env_steps - before) / (step - before)
            )
        before, level = step, next_level
    return level


Count = Annotated[int, BeforeValidator(_not_bool), Field(ge=0)]
PositiveCount = Annotated[Count, Field(ge=1)]
Amount = Annotated[float, BeforeValidator(_not_bool), Field(ge=0, allow_inf_nan=False)]
PositiveAmount = Annotated[Amount, Field(gt=0)]
Fraction = Annotated[Amount, Field(le=1)]
Share = Annotated[float, PlainValidator(_share)]
ShareOrAuto = Annotated[
    Any, PlainValidator(lambda value: "auto" if _word(value, "auto") == "auto" else _share(value))
]
SwitchOrAuto = Annotated[Any, PlainValidator(_switch_or_auto)]
Device = Annotated[str, PlainValidator(_device)]
Code = Annotated[Any, PlainValidator(_code)]
Digest = Annotated[str, PlainValidator(_digest)]
Mixer = Annotated[Any, PlainValidator(_mixer)]
Player = Annotated[Any, PlainValidator(_player)]
# Typed loosely, since pydantic warns when it dumps a list that a plain validator gave to a union.
Schedule = Annotated[Any, PlainValidator(_schedule)]
CountSchedule = Annotated[Any, PlainValidator(_count_schedule)]
ChanceSchedule = Annotated[Any, PlainValidator(_chance_schedule)]
