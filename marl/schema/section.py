"""A checked mapping of settings, whose refusals name the key and the cure."""

from collections.abc import Mapping
from typing import Any, Self, get_args

import pydantic
from pydantic.fields import FieldInfo

from marl.errors import Refused, nearest

CLOSE_SPELLING = 0.8  # below this, difflib's nearest key is more often another thing than a slip
FEW_KEYS = 12


def setting(default: Any, description: str, **options: Any) -> Any:
    return pydantic.Field(default, description=description, **options)


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def fields(cls) -> dict[str, FieldInfo]:
        """By the names that users write."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def check(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = error.errors()
            raise Refused(
                {cls._explain(each, prefix): tuple(map(str, each["loc"])) for each in problems}
            ) from None

    @classmethod
    def refusal(cls, key: str, prefix: str = "") -> str:
        return f"{prefix + key!r} is not a setting that marl honours here.{cls.hint(key, prefix)}"

    @classmethod
    def hint(cls, key: str, prefix: str) -> str:
        """A sentence on what to write in place of an unknown key, or nothing."""
        if len(keys := cls.fields()) > FEW_KEYS:
            return nearest(key, keys, CLOSE_SPELLING)
        return nearest(key, keys, cutoff=0.7) or f" The keys here are: {', '.join(keys)}."

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)

    @classmethod
    def _explain(cls, problem: Mapping[str, Any], prefix: str) -> str:
        *outer, key = map(str, problem["loc"] or ["the settings"])
        prefix += "".join(f"{name}." for name in outer)
        if problem["type"] == "extra_forbidden":
            section = cls
            for name in outer:
                if name in section.fields():  # else it is a key of a mapping of sections
                    section = _section_in(section.fields()[name].annotation) or section
            return section.refusal(key, prefix)
        if problem["type"] == "missing":
            return f"{prefix}{key} is required."
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] == "model_type":
            reason = "it should be a mapping of keys to values"
        elif problem["type"] == "value_error" and isinstance(problem["input"], Mapping) and problem["loc"]:
            return f"{prefix}{key}: {reason}."
        if not problem["loc"]:
            return f"{prefix[:-1]}: {reason}." if prefix else f"{reason}."
        return f"{prefix}{key} cannot be {repr(problem['input'])[:200]}: {reason}."


def _section_in(kind: Any) -> type[Section] | None:
    if get_args(kind) or not isinstance(kind, type):
        return next(filter(None, map(_section_in, get_args(kind))), None)
    return kind if issubclass(kind, Section) else None
