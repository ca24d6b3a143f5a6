"""Settings files as people save and type them: YAML, JSON or TOML."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from marl.errors import ConfigError
from marl.schema import yaml_text
from marl.schema.yaml_text import MAX_DEPTH, MAX_VALUES, Keys, Mistake

MAX_BYTES = 1 << 20
# For a line that did not parse.
CURES = [
    (r"\t", "Indent with spaces, not tabs."),
    (r"[=:]\s*[-+]?\d+,\d", "Write a number with a point and no comma, as in 0.001 or 200_000."),
    (r"[\u00a0\u2007\u202f]", "There is a non-breaking space. Type an ordinary one."),
    (r"^\s*//", "Begin a comment with #."),
    (r"^```", "Remove the lines of backticks."),
    (r"[\u201c\u201d\u2018\u2019]", "Use straight quotes."),
]
YAML_CURES = [
    (r"^\s*[\w.]+\s*=", "Write `key: value`."),
    (r"^\s*[\w.]+:[^\s]", "Put a space after the colon."),
]
TOML_CURES = [
    (r"^\s*[\w.]+\s*:", "Write `key = value`."),
    (r"=\s*(?!true\b|false\b)[A-Za-z]", "Put text in quotes."),
]


class Document(NamedTuple):
    values: dict[str, Any]
    places: dict[Keys, str]  # the file and line of each key


def read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES:,} bytes, too large for an experiment.")
    try:
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8."
        ) from None
    kind = path.suffix.lower()
    if kind == ".json":  # as YAML, for its lines and its care; only JSON may be laid out with tabs
        text = text.replace("\t", " ")
    try:
        values, lines = _toml(text) if kind == ".toml" else yaml_text.parse(text)
        if not isinstance(values, dict):
            raise Mistake(1, "it must hold `key: value` lines, such as `algorithm: qmix`.")
    except Mistake as mistake:
        cures = CURES[1:] + TOML_CURES if kind == ".toml" else CURES + YAML_CURES
        cure = _cure(text, mistake.line, cures) if mistake.wants_cure else ""
        raise ConfigError(f"{path}, line {mistake.line}: {mistake}{cure}") from None
    return Document(
        {str(k): v for k, v in values.items()}, {k: f"{path}, line {n}" for k, n in lines.items()}
    )


def read_value(text: str, source: str) -> Any:
    """What follows the `=` of an override. Unless it opens a list, a mapping or a quote, it is one value."""
    try:
        if text.lstrip().startswith(("[", "{", '"', "'")):
            return yaml_text.parse(text)[0]
        return yaml_text.scalar(text.strip())
    except Mistake as mistake:
        raise ConfigError(f"{source}: {mistake}") from None


def dump(values: Any) -> str:
    return yaml.dump(
        values, Dumper=yaml_text.Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None
    )


def keys_of(values: Any, above: Keys = ()) -> Iterator[Keys]:
    for key, value in values.items() if isinstance(values, Mapping) else ():
        yield (*above, str(key))
        yield from keys_of(value, (*above, str(key)))


def _cure(text: str, line: int, cures: list[tuple[str, str]]) -> str:
    """A parser often notices only on the next line."""
    for candidate in reversed(text.split("\n")[max(line - 2, 0) : line]):
        for pattern, cure in cures:
            if re.search(pattern, candidate):
                return f" {cure}"
    return " Check the indentation, brackets and quotes here and just above."


def _toml(text: str) -> tuple[Any, dict[Keys, int]]:
    too_deep = f"it nests more than {MAX_DEPTH} deep."
    if found := re.search(rf"(?m)^[ \t\[]*[\w\"' -]+(\.[\w\"' -]+){{{MAX_DEPTH}}}", text):  # slow to parse
        raise Mistake(text.count("\n", 0, found.start()) + 1, too_deep)
    try:
        values = tomllib.loads(
            text, parse_float=lambda number: yaml_text.whole_if_meant(number, float(number))
        )
    except RecursionError:
        raise Mistake(1, too_deep) from None
    except ValueError as error:
        found = re.search(r" \(at (line (\d+).*|end of document)\)", str(error))
        line = int(found[2]) if found and found[2] else text.rstrip().count("\n") + 1
        problem = str(error)[: found.start() if found else None]
        if twice := re.search("overwrite|twice|Duplicate", problem):
            problem = "this key is given twice. Keep one"
        raise Mistake(line, f"{problem}.", wants_cure=not twice) from None
    level, count = [values], 0
    for _ in range(MAX_DEPTH + 1):
        nests = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        ]
        count += len(level := [inner for each in nests for inner in each])
    if level or count > MAX_VALUES:
        raise Mistake(1, too_deep if level else f"it holds more than {MAX_VALUES:,} values.")
    return json.loads(json.dumps(values, default=str)), dict(_toml_lines(text))  # dates stay text, as in YAML


def _toml_lines(text: str) -> Iterator[tuple[Keys, int]]:
    table: Keys = ()
    for number, line in enumerate(text.split("\n"), 1):
        if found := re.match(r"\s*(\[+)?([\w.\"' -]+)[\]=]", line):
            keys = tuple(part.strip(" \"'") for part in found[2].split("."))
            table = keys if found[1] else table
            yield keys if found[1] else table + keys, number
