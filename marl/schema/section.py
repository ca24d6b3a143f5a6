"""A checked mapping of settings, whose refusals name the key and the cure."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, get_args

import pydantic

from marl.errors import Refused, nearest


def setting(default: Any, description: str, **options: Any) -> Any:
    return pydantic.Field(default, description=description, **options)


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)
    counterparts: ClassVar[Mapping[str, str]] = {}  # for keys whose cure is not the nearest by spelling

    @classmethod
    def fields(cls) -> dict[str, pydantic.fields.FieldInfo]:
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
        known = cls.counterparts.get(key)
        hint = f" Use {known!r}." if known else nearest(key, cls.fields(), cutoff=0)
        return f"{prefix + key!r} is not a setting that marl honours here.{hint}"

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
