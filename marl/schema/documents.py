"""Settings files as people save and type them: YAML, JSON or TOML."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from marl.errors import ConfigError
from marl.schema import yaml_text
from marl.schema.section import Values
from marl.schema.yaml_text import MAX_DEPTH, MAX_VALUES, Dumper, Keys, Mistake, whole_if_meant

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
    """A settings file's content."""

    values: Values
    places: dict[Keys, str]  # the file and line of each key


def read(path: Path) -> Document:
    """The settings in a file. A refusal names the line, and where it can the cure."""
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
    if kind == ".json":  # as YAML, for its line numbers and its checks; only JSON may be laid out with tabs
        text = text.replace("\t", " ")
    try:
        values, lines = _toml(text) if kind == ".toml" else yaml_text.parse(text)
        if not isinstance(values, dict):
            raise Mistake(1, "it must hold `key: value` lines, such as `algorithm: qmix`.")
    except Mistake as mistake:
        cures = CURES[1:] + TOML_CURES if kind == ".toml" else CURES + YAML_CURES
        cure = _cure(text, mistake.line, cures) if mistake.wants_cure else ""
        raise ConfigError(f"{path}, line {mistake.line}: {mistake}{cure}") from None
    places = {keys: f"{path}, line {line}" for keys, line in lines.items()}
    return Document({str(key): value for key, value in values.items()}, places)


def read_value(text: str, source: str) -> object:
    """The value after an override's `=`: a scalar, unless it opens a list, a mapping or a quote."""
    try:
        if text.lstrip().startswith(("[", "{", '"', "'")):
            return yaml_text.parse(text)[0]
        return yaml_text.scalar(text.strip())
    except Mistake as mistake:
        raise ConfigError(f"{source}: {mistake}") from None


def dump(values: object) -> str:
    """YAML that `read` takes back unchanged."""
    return yaml.dump(values, None, Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


def keys_of(values: object, above: Keys = ()) -> Iterator[Keys]:
    """The path of every key in nested mappings."""
    if isinstance(values, Mapping):
        for key, value in values.items():
            yield (*above, str(key))
            yield from keys_of(value, (*above, str(key)))


def _cure(text: str, line: int, cures: list[tuple[str, str]]) -> str:
    """Advice on the line, or on the one before: a parser often notices only on the next."""
    for candidate in reversed(text.split("\n")[max(line - 2, 0) : line]):
        for pattern, cure in cures:
            if re.search(pattern, candidate):
                return f" {cure}"
    return " Check the indentation, brackets and quotes here and just above."


def _toml(text: str) -> tuple[object, dict[Keys, int]]:
    too_deep = f"it nests more than {MAX_DEPTH} deep."
    if found := re.search(rf"(?m)^[ \t\[]*[\w\"' -]+(\.[\w\"' -]+){{{MAX_DEPTH}}}", text):  # slow to parse
        raise Mistake(text.count("\n", 0, found.start()) + 1, too_deep)
    try:
        values = tomllib.loads(text, parse_float=lambda number: whole_if_meant(number, float(number)))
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
        nests = [each for each in level if isinstance(each, dict | list)]
        level = [inner for each in nests for inner in (each.values() if isinstance(each, dict) else each)]
        count += len(level)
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
