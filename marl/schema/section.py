"""A checked mapping of settings, whose errors name the key and the fix."""

from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any, Literal, Self, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from marl.errors import Refused, nearest

CLOSE_SPELLING = 0.8  # below this similarity, the nearest key is seldom the one that was meant
FEW_KEYS = 12
Values = dict[str, Any]  # settings as a user wrote them, unchecked
Keys = tuple[str, ...]  # the path to a nested key


def keys_of(values: object, above: Keys = ()) -> Iterator[Keys]:
    """The path of every key in nested mappings."""
    if isinstance(values, Mapping):
        for key, value in values.items():
            yield (*above, str(key))
            yield from keys_of(value, (*above, str(key)))


def setting(default: object, description: str, **options: Any) -> Any:
    """A field of a section. Its description goes into the docs' tables."""
    return pydantic.Field(default, description=description, **options)


class Section(pydantic.BaseModel):
    """A frozen set of checked settings, which refuses unknown keys."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def fields(cls) -> dict[str, FieldInfo]:
        """The fields, by the names that users write."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def check(cls, values: Mapping[str, object], prefix: str = "") -> Self:
        """The section that `values` give, or one `Refused` with all their problems."""
        try:
            return cls.model_validate(cls._as_meant(values))
        except pydantic.ValidationError as error:
            problems = {cls._explain(each, prefix): tuple(map(str, each["loc"])) for each in error.errors()}
            raise Refused(problems) from None

    @classmethod
    def refusal(cls, key: str, prefix: str = "") -> str:
        """The message for an unknown key. `prefix` is the dotted path of this section."""
        return f"{prefix + key!r} is not a setting that marl honours here.{cls.hint(key, prefix)}"

    @classmethod
    def hint(cls, key: str, prefix: str) -> str:
        """A sentence on what to write in place of an unknown key, or an empty string."""
        if len(keys := cls.fields()) > FEW_KEYS:
            return nearest(key, keys, CLOSE_SPELLING)
        return nearest(key, keys, cutoff=0.7) or f" The keys here are: {', '.join(keys)}."

    def to_json(self) -> Values:
        """The settings as nested dicts, under the names that users write."""
        return self.model_dump(by_alias=True)

    @classmethod
    def _as_meant(cls, values: Any) -> Any:
        """The values, with the case of each choice corrected, and without mappings that were left bare."""
        if not isinstance(values, Mapping):
            return values
        meant, fields = dict(values), cls.fields()
        for key in values.keys() & fields.keys():
            value, field = values[key], fields[key]
            if (
                value is None
                and isinstance(field.default, dict)
                and NoneType not in get_args(field.annotation)
            ):
                del meant[key]
            elif isinstance(value, str):
                meant[key] = _choices_in(field.annotation).get(value.lower(), value)
            elif (section := _section_in(field.annotation)) and get_origin(field.annotation) is not dict:
                meant[key] = section._as_meant(value)
        return meant

    @classmethod
    def _explain(cls, problem: ErrorDetails, prefix: str) -> str:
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


def _section_in(kind: object) -> type[Section] | None:
    if get_args(kind) or not isinstance(kind, type):
        return next(filter(None, map(_section_in, get_args(kind))), None)
    return kind if issubclass(kind, Section) else None


def _choices_in(kind: object) -> dict[str, str]:
    """The words that a type allows, by their lower case."""
    if get_origin(kind) is Literal:
        return {each.lower(): each for each in get_args(kind) if isinstance(each, str)}
    return {word: choice for inner in get_args(kind) for word, choice in _choices_in(inner).items()}
