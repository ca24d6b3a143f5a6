"""The `curriculum` setting: stages of an env's reset options, and when each is passed."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator

from marl.schema import values as kinds
from marl.schema.section import Section, Values, setting


def _goal(value: object) -> object:
    limit = value["below"] if isinstance(value, dict) and value.keys() == {"below"} else value
    if not kinds.is_number(limit):
        raise ValueError("it is a number to reach, or {below: NUMBER}")
    return value


class Stage(Section):
    """One stage of a curriculum."""

    options: Values = setting({}, "For the env's `reset(options=...)`.")
    until: dict[str, Annotated[Any, PlainValidator(_goal)]] = setting(
        {}, "The stage ends at the first of these goals that is met."
    )


def _in_order(stages: list[Stage]) -> list[Stage]:
    *earlier, last = stages
    if not all(stage.until for stage in earlier):
        raise ValueError("each stage but the last needs an `until`, or the next would never begin")
    if last.until:
        raise ValueError("the last stage has no `until`: it lasts until the run's `stop`")
    return stages


Stages = Annotated[list[Stage], Field(min_length=1), AfterValidator(_in_order)]
