"""Reading YAML as people type it."""

import re
from typing import Any

import yaml

from marl.errors import ConfigError

MAX_BYTES = 1 << 20
EXPONENT = re.compile(r"^[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if (key.tag, key.value) in seen:  # PyYAML would keep the last in silence
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add((key.tag, key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _kind in (_Loader, _Dumper):  # YAML 1.1 takes 5e-4 for text
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, list("-+.0123456789"))


def parse(text: bytes | str, source: str) -> Any:
    """Bytes may be UTF-8 or UTF-16, with a byte-order mark."""
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{source} is over {MAX_BYTES} bytes, too large for an experiment.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cure = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise ConfigError(f"{source}{line}: {error.problem}.{cure}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{source} is not UTF-8 text ({error.reason}, at {error.position}). Save it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} cannot be read: {error}.") from None


def dump(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)
