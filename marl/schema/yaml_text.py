"""YAML without its traps: `5e-4` is a number, `010` is ten, `1:30` is text, and aliases are bounded."""

import itertools
import re
from typing import Any

import yaml

MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 32, 50_000, 2_000_000
Keys = tuple[str, ...]
INTEGER = r"[-+]?[0-9][0-9_]{0,99}"
NUMBER = r"[-+]?(([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)"
COMMA = r"[-+]?[0-9]+(,[0-9]+)+(\.[0-9]+)?([eE][-+]?[0-9]+)?"
BLANK = re.compile(r"[ \t]+")
LOOKALIKES = {
    "\u00a0\u2007\u202f": "a non-breaking space. Type an ordinary one",
    "\u200b\ufeff": "an invisible character. Type the line again",
    "\u2212\u2013": "a dash that is not a minus sign. Type -",
    "\u201c\u201d\u2018\u2019": "a curly quote. Use straight ones",
}


class Mistake(Exception):
    """A problem on a line of a settings file. `wants_cure` asks for advice on that line's syntax."""

    def __init__(self, line: int, problem: str, wants_cure: bool = False) -> None:
        super().__init__(problem)
        self.line, self.wants_cure = line, wants_cure


class Loader(yaml.SafeLoader):
    """PyYAML's safe loader, with the number rules of this module."""

    def scan_to_next_token(self) -> None:
        """Also passes over tabs that indent nothing, which YAML allows and PyYAML does not."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (blank := BLANK.match(self.buffer, self.pointer)):
            if self.allow_simple_key and not self.flow_level and self.peek(len(blank[0])) not in "#\n\0":
                return
            self.forward(len(blank[0]))
            super().scan_to_next_token()

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        """A scalar's text, with surrogate pairs joined: JSON spells a rare character as two escapes."""
        return str(super().construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")


class Dumper(yaml.SafeDumper):
    """PyYAML's safe dumper, which quotes what `Loader` would misread or refuse."""

    def ignore_aliases(self, data: object) -> bool:
        """True: repeated values are written out."""
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Text, in quotes if it has a character that would be refused without them."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if _lookalike(data) else None)


def _number(loader: Loader, node: yaml.ScalarNode) -> int | float:
    if re.fullmatch(INTEGER, node.value):
        return int(node.value.replace("_", ""))
    return whole_if_meant(node.value, loader.construct_yaml_float(node))


def whole_if_meant(text: str, value: float) -> int | float:
    """`value`, as an int if it was written like `2e5`, for an env that counts with it."""
    is_whole = re.search(r"[eE]\+?[0-9]", text) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


_FLOAT = "tag:yaml.org,2002:float"
Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":bool", ":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
Loader.add_constructor(_FLOAT, _number)
for _kind in (Loader, Dumper):
    _kind.add_implicit_resolver(_FLOAT, re.compile(f"({NUMBER})$"), list("-+.0123456789"))
    _kind.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])
Dumper.add_implicit_resolver("!comma", re.compile(f"({COMMA})$"), list("-+0123456789"))  # to quote it
Dumper.add_representer(str, Dumper.represent_str)


def parse(text: str) -> tuple[object, dict[Keys, int]]:
    """The values, and the line of each key."""
    lines: dict[Keys, int] = {}
    try:
        _check_size(text)
        loader = Loader(text)
        if (root := loader.get_single_node()) is None:
            return None, lines
        _check(root, (), lines)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        unclosed = error.context_mark and re.search("simple key|quoted scalar", str(error.context))
        mark = error.context_mark if unclosed else error.problem_mark
        raise Mistake(mark.line + 1 if mark else 1, f"{error.problem}.", wants_cure=True) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Mistake(line, "it holds a control character. Remove that.") from None
    except (ValueError, LookupError, AttributeError) as error:  # from a tag, such as `!!int x`
        raise Mistake(1, f"a value cannot be read: {error}.") from None


def scalar(text: str) -> object:
    """The value of one unquoted word or number."""
    _check_plain(text, 1)
    loader = Loader("")
    tag = loader.resolve(yaml.ScalarNode, text, (True, False))
    return text if tag.endswith((":str", ":merge")) else loader.construct_object(yaml.ScalarNode(tag, text))


def _check_size(text: str) -> None:
    """Refuses too many values or characters or too deep a nest, with aliases written out, before building."""
    sizes: dict[str | None, tuple[int, int, int]] = {}  # by anchor: its values, characters and depth
    nests: list[list[Any]] = [[None, 0, 0, 0]]  # each one's anchor, the two counts before it, and its depth
    count = characters = 0
    for event in yaml.parse(text, Loader):
        line, depth = getattr(event.start_mark, "line", 0) + 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            sizes.pop(event.anchor, None)
            nests.append([event.anchor, count, characters, 0])
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_before, characters_before, inner = nests.pop()
            depth = inner + 1
            sizes[anchor] = count - count_before, characters - characters_before, depth
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                problem = "names nothing that is complete above it. If it is text, quote it."
                raise Mistake(line, f"*{event.anchor} {problem}")
            values, length, depth = sizes[event.anchor]
            count, characters = count + values, characters + length
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1, len(event.value), 0
            count, characters = count + 1, characters + len(event.value)
        nests[-1][3] = max(nests[-1][3], depth)
        if len(nests) - 1 + depth > MAX_DEPTH:
            raise Mistake(line, f"it nests more than {MAX_DEPTH} deep.")
        for found, most, unit in ((count, MAX_VALUES, "values"), (characters, MAX_CHARACTERS, "characters")):
            if found > most:
                raise Mistake(line, f"it holds more than {most:,} {unit}, with its aliases written out.")


def _check(node: yaml.Node, above: Keys, lines: dict[Keys, int]) -> None:
    if isinstance(node, yaml.ScalarNode):
        if not node.style:
            _check_plain(node.value, node.start_mark.line + 1)
    elif isinstance(node, yaml.SequenceNode):
        _check_commas(node.value)
        for index, item in enumerate(node.value):
            _check(item, (*above, str(index)), lines)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[tuple[str, str], int] = {}
        for place, (key, value) in enumerate(node.value):
            line, name = key.start_mark.line + 1, (key.tag, str(key.value))
            if name in seen:  # PyYAML would keep the last in silence
                raise Mistake(
                    line, f"{key.value!r} is given twice; the first is on line {seen[name]}. Keep one."
                )
            bare = node.flow_style and value.value == "" and not (value.style or key.style)
            if place and bare:  # `{lr: 0,001}` reads as two keys
                _check_plain(f"{node.value[place - 1][1].value},{key.value}", line)
            if bare and re.search("[:=]", str(key.value)):
                raise Mistake(line, f"{key.value!r} has no value. Write `key: value`, with a space.")
            seen[name] = lines[(*above, str(key.value))] = line
            _check(key, above, lines)
            _check(value, (*above, str(key.value)), lines)


def _check_commas(items: list[yaml.Node]) -> None:
    """`[1,2]` is two numbers, but `[0,001]` and `[0,5, 1,5]` were hardly meant as more than one and two."""
    pairs = [(a, b, b.start_mark.index - a.end_mark.index) for a, b in itertools.pairwise(items)]
    spaced = any(gap > 1 for *_, gap in pairs)
    for a, b, gap in pairs:
        if not (isinstance(a, yaml.ScalarNode) and isinstance(b, yaml.ScalarNode)) or a.style or b.style:
            continue
        if gap == 1 and (spaced or re.match("0[0-9]", b.value)):
            _check_plain(f"{a.value},{b.value}", b.start_mark.line + 1)


def _check_plain(text: str, line: int) -> None:
    if re.fullmatch(COMMA, text):
        cure = text.replace(",", ".", 1)
        if re.fullmatch(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?", text):
            may_be_decimal = re.fullmatch(r"[-+]?[0-9]+,(?!000)[0-9]{3}", text)
            cure = text.replace(",", "_") + (f", or {cure} if that is a decimal" if may_be_decimal else "")
        raise Mistake(
            line,
            f"{text} has a comma. Write {cure}; put a list in [ ] with a space after each comma, and text in "
            "quotes.",
        )
    if problem := _lookalike(text):
        raise Mistake(line, f"{text!r} has {problem}, or put the text in quotes.")


def _lookalike(text: str) -> str | None:
    """Quotes and dashes count only at the start, since they are ordinary inside a name."""
    for characters, problem in LOOKALIKES.items():
        where = text[:1] if "dash" in problem or "quote" in problem else text
        if set(where) & set(characters):
            return problem
    return None
