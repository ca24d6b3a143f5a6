"""Reads settings from YAML, JSON or TOML files, and writes them as YAML. docs/settings.md has the rules."""

import io
import itertools
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel import yaml

from marl.errors import ConfigError
from marl.schema.section import Keys, Values

MAX_BYTES, MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 1 << 20, 32, 50_000, 2_000_000
TOO_DEEP = f"it nests more than {MAX_DEPTH} deep."
TAG = "tag:yaml.org,2002:"
# The types of unquoted values. Any other is text, even a date.
TYPES = {
    "bool": r"yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "null": r"~|null|Null|NULL|None|",
    "int": r"[-+]?[0-9][0-9_]{0,99}",
    "float": r"[-+]?(([0-9][0-9_]*+\.?[0-9_]*+|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))"
    r"|\.(nan|NaN|NAN)",
    "merge": "<<",
}
# Characters that word processors and web pages slip into an unquoted value.
LOOKALIKES = {
    r"[\u00a0\u2007\u202f]": "a non-breaking space. Type an ordinary one",
    r"[\u200b\ufeff]": "an invisible character. Type the line again",
    r"^[\u2212\u2013]": "a dash that is not a minus sign. Type -",
    r"^[\u201c\u201d\u2018\u2019]": "a curly quote. Use straight ones",
}
# Advice for a line that does not parse.
ADVICE = {
    r"[=:]\s*[-+]?\d+,\d": "Write a number with a point and no comma, as in 0.001 or 200_000.",
    r"[\u00a0\u2007\u202f]": "There is a non-breaking space. Type an ordinary one.",
    r"^\s*//": "Begin a comment with #.",
    r"^```": "Remove the lines of backticks.",
    r"[\u201c\u201d\u2018\u2019]": "Use straight quotes.",
}
YAML_ADVICE = {
    r"^ *\t": "Indent with spaces, not tabs.",
    **ADVICE,
    r"^\s*[\w.]+\s*=": "Write `key: value`.",
    r"^\s*[\w.]+:[^\s]": "Put a space after the colon.",
    r"[:,\[-] *\*": "If that is text, put it in quotes.",
}
TOML_ADVICE = ADVICE | {
    r"^\s*[\w.]+\s*:": "Write `key = value`.",
    r"=\s*(?!true\b|false\b)[A-Za-z]": "Put text in quotes.",
}
# YAML allows tabs between tokens, and ruamel.yaml does not. The first group is text, which keeps its tabs.
SEPARATING_TABS = re.compile(
    r"""(?m)(^( *+).*[|>][-+]?\n(?:\2 .*\n?|\n)*|'[^'\n]*'|"[^"\n]*")|(?<=\S)[ \t]+|^[ \t]++(?=#|$)"""
)
Lines = dict[Keys, int]


class Document(NamedTuple):
    """A settings file's content."""

    values: Values
    places: dict[Keys, str]  # the file and line of each key


class _Mistake(Exception):
    """A problem on one line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def read(path: Path, list_key: str | None = None) -> Document:
    """The settings in a file. An error names the line and, if possible, the fix.

    With `list_key`, the file may be a bare list, which is then that key's value.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path} is over {MAX_BYTES:,} bytes, too large for an experiment.")
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
        if path.suffix.lower() == ".json":  # read as YAML, for line numbers; but JSON may indent with tabs
            text = text.replace("\t", " ")
        values, lines = _parse_toml(text) if path.suffix.lower() == ".toml" else _parse_yaml(text)
        if list_key and isinstance(values, list):
            values, lines = {list_key: values}, {}
        if not isinstance(values, dict):
            raise _Mistake(1, "it must hold `key: value` lines, such as `algorithm: qmix`.")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 or UTF-16. Save it as UTF-8.") from None
    except _Mistake as mistake:
        raise ConfigError(f"{path}, line {mistake.line}: {mistake}") from None
    places = {keys: f"{path}, line {line}" for keys, line in lines.items()}
    return Document({str(key): value for key, value in values.items()}, places)


def read_value(text: str, source: str) -> object:
    """The value after an override's `=`. Text needs no quotes, even if it holds `#` or `:`."""
    text = text.strip()
    try:
        if text.startswith(("[", "{", '"', "'")) or _type_of(text) not in ("str", "merge"):
            return _parse_yaml(text)[0]
        _refuse_slip(text, 1)
        return text
    except _Mistake as mistake:
        raise ConfigError(f"{source}: {mistake}") from None


def dump(values: object) -> str:
    """YAML that `read` takes back unchanged, as does a reader of YAML 1.1, such as PyYAML."""
    writer, stream = yaml.YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer, writer.version = _Representer, (1, 1)
    writer.width = MAX_BYTES  # ruamel.yaml loses spaces where it folds a long line
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(values, stream)
    return re.sub(r"^%YAML 1.1\n---\s", "", stream.getvalue())


def _type_of(text: str) -> str:
    return next((name for name, pattern in TYPES.items() if re.fullmatch(pattern, text)), "str")


def _whole_if_meant(text: str, value: float) -> int | float:
    """`value`, as an int if it was written like `2e5`, since an env may count with it."""
    is_whole = re.search(r"[eE]\+?[0-9]", text) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


class _Resolver(yaml.VersionedResolver):
    """Gives unquoted values their `TYPES`."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """The tag of a node that has no explicit one."""
        if kind is yaml.ScalarNode and implicit[0]:
            return yaml.tag.Tag(suffix=TAG + _type_of(value))
        return super().resolve(kind, value, implicit)


class _Constructor(yaml.SafeConstructor):
    """Reads `010` as ten, `2e5` as an int, and JSON's pairs of surrogate escapes as one character."""

    def _number(self, node: yaml.ScalarNode) -> int | float:
        if _type_of(node.value) == "int":
            return int(node.value.replace("_", ""))
        return _whole_if_meant(node.value, self.construct_yaml_float(node))

    def _text(self, node: yaml.ScalarNode) -> str:
        return self.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16")


class _Representer(yaml.SafeRepresenter):
    """Quotes text that `read` would misread or refuse."""

    def ignore_aliases(self, data: object) -> bool:
        """True, so that repeated values are written out."""
        return True

    def _text(self, data: str) -> yaml.ScalarNode:
        needs_quotes = _type_of(data) != "str" or _slip_in(data) or not data.isprintable()
        return self.represent_scalar(TAG + "str", data, '"' if needs_quotes else None)


_Constructor.add_constructor(TAG + "int", _Constructor._number)
_Constructor.add_constructor(TAG + "float", _Constructor._number)
_Constructor.add_constructor(TAG + "str", _Constructor._text)
_Representer.add_representer(str, _Representer._text)


def _parse_yaml(text: str) -> tuple[object, Lines]:
    text = SEPARATING_TABS.sub(lambda found: found[1] or found[0].replace("\t", " "), text)
    reader = yaml.YAML(typ="safe", pure=True)
    reader.Resolver, reader.Constructor, reader.max_depth = _Resolver, _Constructor, MAX_DEPTH + 1
    try:
        if (root := reader.compose(text)) is None:
            return None, {}
        lines = _checked_lines(root)
        return reader.constructor.construct_document(root), lines
    except yaml.composer.MaxDepthExceededError as error:
        raise _Mistake(error.problem_mark.line + 1, TOO_DEEP) from None
    except yaml.error.MarkedYAMLError as error:
        is_unclosed = error.context_mark and re.search("simple key|quoted scalar", str(error.context))
        mark = error.context_mark if is_unclosed else error.problem_mark or error.context_mark
        line, problem = mark.line + 1 if mark else 1, error.problem or error.context
        raise _Mistake(line, f"{problem}. {_advice(text, line, YAML_ADVICE)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _Mistake(line, "it holds a control character. Remove that.") from None
    except (ValueError, LookupError, TypeError, AssertionError) as error:  # from a tag, such as `!!int x`
        raise _Mistake(1, f"a value cannot be read: {error}.") from None


def _checked_lines(root: yaml.Node) -> Lines:
    """The line of each key. Refuses typing slips, and a document that its aliases make too large."""
    lines, count, characters = Lines(), 0, 0

    def visit(node: yaml.Node, above: Keys, line: int) -> None:
        nonlocal count, characters
        is_scalar, line = isinstance(node, yaml.ScalarNode), max(line, node.start_mark.line + 1)
        count, characters = count + 1, characters + (len(node.value) if is_scalar else 0)
        if count > MAX_VALUES or characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values" if count > MAX_VALUES else f"{MAX_CHARACTERS:,} characters"
            raise _Mistake(line, f"it holds more than {limit}, with its aliases written out.")
        if len(above) + (not is_scalar) > MAX_DEPTH:
            raise _Mistake(line, TOO_DEEP)
        if _is_unquoted(node):
            _refuse_slip(node.value, line)
        elif isinstance(node, yaml.SequenceNode):
            _refuse_decimal_commas(node.value)
            for index, item in enumerate(node.value):
                visit(item, (*above, str(index)), line)
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                visit(key, (*above, "?"), line)
                lines[keys := (*above, str(key.value))] = key.start_mark.line + 1
                visit(value, keys, max(line, lines[keys]))
            _refuse_slips_in_keys(node)

    visit(root, (), 1)
    return lines


def _is_unquoted(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style


def _refuse_slips_in_keys(mapping: yaml.MappingNode) -> None:
    seen: dict[tuple[str, str], int] = {}
    for place, (key, value) in enumerate(mapping.value):
        line, name = key.start_mark.line + 1, (key.tag, str(key.value))
        if name in seen:
            raise _Mistake(
                line, f"{key.value!r} is given twice; the first is on line {seen[name]}. Keep one."
            )
        seen[name] = line
        if mapping.flow_style and _is_unquoted(key) and _is_unquoted(value) and not value.value:
            if place:  # `{lr: 0,001}` reads as two keys
                _refuse_slip(f"{mapping.value[place - 1][1].value},{key.value}", line)
            if re.search("[:=]", key.value):
                raise _Mistake(line, f"{key.value!r} has no value. Write `key: value`, with a space.")


def _refuse_decimal_commas(items: list[yaml.Node]) -> None:
    """`[1,2]` is two numbers, but `[0,001]` and `[0,5, 1,5]` were meant as decimals."""
    pairs = [(a, b, b.start_mark.index - a.end_mark.index) for a, b in itertools.pairwise(items)]
    is_spaced = any(gap > 1 for *_, gap in pairs)
    for a, b, gap in pairs:
        if gap == 1 and _is_unquoted(a) and _is_unquoted(b) and (is_spaced or re.match("0[0-9]", b.value)):
            _refuse_slip(f"{a.value},{b.value}", b.start_mark.line + 1)


def _refuse_slip(text: str, line: int) -> None:
    if problem := _slip_in(text):
        raise _Mistake(line, problem)


def _slip_in(text: str) -> str | None:
    """What is wrong with an unquoted value that YAML would silently take as text."""
    if re.fullmatch(r"[-+]?[0-9]+(,[0-9]+)+(\.[0-9]+)?([eE][-+]?[0-9]+)?", text):
        fix = text.replace(",", ".", 1)
        if re.fullmatch(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?", text):
            may_be_decimal = re.fullmatch(r"[-+]?[0-9]+,(?!000)[0-9]{3}", text)
            fix = text.replace(",", "_") + (f", or {fix} if that is a decimal" if may_be_decimal else "")
        others = "put a list in [ ] with a space after each comma, and text in quotes"
        return f"{text} has a comma. Write {fix}; {others}."
    found = next((problem for pattern, problem in LOOKALIKES.items() if re.search(pattern, text)), None)
    return found and f"{text!r} has {found}, or put the text in quotes."


def _advice(text: str, line: int, advice: dict[str, str]) -> str:
    """How to fix this line or the one before, since a parser often notices a mistake only on the next."""
    near = reversed(text.split("\n")[max(line - 2, 0) : line])
    fixes = (fix for each in near for pattern, fix in advice.items() if re.search(pattern, each))
    return next(fixes, "Check the indentation, brackets and quotes here and just above.")


def _parse_toml(text: str) -> tuple[object, Lines]:
    if found := re.search(rf"(?m)^[ \t\[]*[\w\"' -]+(\.[\w\"' -]+){{{MAX_DEPTH}}}", text):  # slow to parse
        raise _Mistake(text.count("\n", 0, found.start()) + 1, TOO_DEEP)
    try:
        values = tomllib.loads(text, parse_float=lambda number: _whole_if_meant(number, float(number)))
    except RecursionError:
        raise _Mistake(1, TOO_DEEP) from None
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        line = int(found[1]) if (found := re.match(r"line (\d+)", place)) else text.rstrip().count("\n") + 1
        if re.search("overwrite|twice|Duplicate", problem):
            raise _Mistake(line, "this key is given twice. Keep one.") from None
        raise _Mistake(line, f"{problem}. {_advice(text, line, TOML_ADVICE)}") from None
    level, count = [values], 0
    for _ in range(MAX_DEPTH + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        level = [inner for each in nests for inner in (each.values() if isinstance(each, dict) else each)]
        count += len(level)
    if level or count > MAX_VALUES:
        raise _Mistake(1, TOO_DEEP if level else f"it holds more than {MAX_VALUES:,} values.")
    return json.loads(json.dumps(values, default=str)), dict(_toml_lines(text))  # dates stay text, as in YAML


def _toml_lines(text: str) -> Iterator[tuple[Keys, int]]:
    table: Keys = ()
    for number, line in enumerate(text.split("\n"), 1):
        if found := re.match(r"\s*(\[+)?([\w.\"' -]+)[\]=]", line):
            keys = tuple(part.strip(" \"'") for part in found[2].split("."))
            table = keys if found[1] else table
            yield keys if found[1] else table + keys, number
