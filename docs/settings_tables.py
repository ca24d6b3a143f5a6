"""Rewrites the tables of settings.md from the code: `python docs/settings_tables.py`. A test compares."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from marl.algorithms.settings import DQNSettings, PPOSettings, QMIXSettings, QSettings
from marl.experiments.experiment import RunSettings
from marl.rllib.settings import Section, Settings

PAGE = Path(__file__).with_name("settings.md")
# Each table's class, and the class whose keys an earlier table has.
TABLES = {
    "run": (RunSettings, Section),
    "common": (Settings, Section),
    "q": (QSettings, Settings),
    "qmix": (QMIXSettings, QSettings),
    "dqn": (DQNSettings, QSettings),
    "ppo": (PPOSettings, Settings),
}


def rows(section: type[Section], base: type[Section] = Section, prefix: str = "") -> Iterator[str]:
    for key, field in section.fields().items():
        if key in base.fields() and field.default == base.fields()[key].default:
            continue
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from rows(field.annotation, prefix=f"{prefix}{key}.")
        else:
            default = json.dumps(field.default).replace('"', "")
            yield f"| `{prefix}{key}` | `{default}` | {field.description} |\n"


def refreshed(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n| Key | Default | Meaning |\n|---|---|---|\n" + "".join(
            rows(*TABLES[match[1]])
        )

    return re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
