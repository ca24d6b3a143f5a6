"""Rewrites the docs' tables of settings from the code: `python docs/settings_tables.py`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from marl.config.algorithm_settings import (
    BCSettings,
    DQNSettings,
    PPOSettings,
    QMIXSettings,
    QSettings,
    ReplaySettings,
    SACSettings,
)
from marl.config.run_settings import RunSettings, Sweep
from marl.config.self_play import SelfPlay
from marl.config.settings import Settings
from marl.envs.active_pose.model_options import BoxNoise, Detector, PoseModel
from marl.envs.active_pose.options import Build, Options
from marl.envs.doom_team.env import Options as DoomOptions
from marl.envs.engines.game import GameOptions
from marl.envs.engines.godot import Options as GodotOptions
from marl.envs.engines.unity import Options as UnityOptions
from marl.envs.sumo_grid import Options as SumoOptions
from marl.perception.backbone.settings import Perception
from marl.schema.section import Section

PAGES = [
    Path(__file__).with_name(f"{name}.md")
    for name in (
        "settings",
        "sweeps",
        "active-pose",
        "active-pose-own",
        "doom-team",
        "stepping",
        "extending",
        "perception",
        "engines",
    )
]
# Each table's class, and the class whose keys an earlier table has.
TABLES = {
    "run": (RunSettings, Section),
    "sweep": (Sweep, Section),
    "common": (Settings, Section),
    "replay": (ReplaySettings, Settings),
    "q": (QSettings, ReplaySettings),
    "sac": (SACSettings, ReplaySettings),
    "qmix": (QMIXSettings, QSettings),
    "dqn": (DQNSettings, QSettings),
    "ppo": (PPOSettings, Settings),
    "bc": (BCSettings, Settings),
    "active_pose": (Options, Section),
    "self_play": (SelfPlay, Section),
    "perception": (Perception, Section),
    "build": (Build, Section),
    "doom_team": (DoomOptions, Section),
    "sumo_grid": (SumoOptions, Section),
    "game": (GameOptions, Section),
    "godot": (GodotOptions, GameOptions),
    "unity": (UnityOptions, GameOptions),
    "pose_model": (PoseModel, Section),
    "detector": (Detector, Section),
    "box_noise": (BoxNoise, Section),
}


def rows(section: type[Section], base: type[Section] = Section, prefix: str = "") -> Iterator[str]:
    """A section's lines of Markdown, less those of the keys that `base` has with the same default."""
    for key, field in section.fields().items():
        if key in base.fields() and field.default == base.fields()[key].default:
            continue
        if not field.description:  # a section that has no table of its own
            yield from rows(field.annotation, prefix=f"{prefix}{key}.")
        else:
            default = json.dumps(field.default).replace('"', "")
            shown = "" if "Default: " in field.description and field.default is not None else f"`{default}`"
            yield f"| `{prefix}{key}` | {shown} | {field.description} |\n"


def refreshed(page: str) -> str:
    """A page with each marked table written anew."""

    def table(match: re.Match[str]) -> str:
        head = f"<!-- {match[1]} -->\n| Key | Default | Meaning |\n|---|---|---|\n"
        return head + "".join(rows(*TABLES[match[1]]))

    return re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page.read_text()))
