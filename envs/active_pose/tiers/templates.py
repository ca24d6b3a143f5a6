"""The placeholders in a build's commands and object names."""

import re
from collections.abc import Sequence

import numpy as np

from marl.binaries.crowd_sim.render import mask_color
from marl.binaries.crowd_sim.scenes import SCENES
from marl.envs.active_pose.options import Build, Options

PERSONAL = re.compile(r"\{(person|index|number|x|y|z|yaw|color)\}")
RANGE = re.compile(r"\{(-?[0-9]+(?:\.[0-9]+)?)\.\.(-?[0-9]+(?:\.[0-9]+)?)\}")
BODY_RADIUS = 40.0
TRIES = 200  # for a person's place


def fill(template: str, **values: object) -> str:
    """Fills `{name}` placeholders. `str.format` would fail, since a command may contain JSON."""
    for name, value in values.items():
        template = template.replace(f"{{{name}}}", str(value))
    return template


def person_names(build: Build, count: int) -> list[str]:
    """The object names of an episode's people, the target first."""
    if isinstance(build.people, str):
        return [fill(build.people, index=index, number=index + 1) for index in range(count)]
    return build.people[:count]


def spare_people(build: Build, count: int, objects: Sequence[str]) -> list[str]:
    """Those of the level's `objects` that are people, but not among an episode's `count`."""
    known = [build.people] if isinstance(build.people, str) else build.people
    parts = [re.split(r"\{index\}|\{number\}", template) for template in known]
    pattern = "|".join("[0-9]+".join(map(re.escape, each)) for each in parts)
    used = person_names(build, count)
    return [name for name in objects if re.fullmatch(pattern, name) and name not in used]


def reset_commands(build: Build, options: Options, seed: int, heights: Sequence[float]) -> list[str]:
    """The commands that start an episode. Per-person commands repeat, with `heights` as their `{z}`."""
    rng = np.random.default_rng([seed, 3])
    people = []
    if any(map(PERSONAL.search, build.commands.reset)):
        places = _starting_places(build, options, rng) + build.origin[:2]
        people = [
            {
                "person": name,
                "index": index,
                "number": index + 1,
                "x": f"{places[index, 0]:.3f}",
                "y": f"{places[index, 1]:.3f}",
                "z": f"{heights[index]:.3f}",
                "yaw": f"{rng.uniform(-180, 180):.3f}",
                "color": "{} {} {}".format(*mask_color(index)),
            }
            for index, name in enumerate(person_names(build, options.people))
        ]
    return [
        RANGE.sub(lambda match: _draw(match, rng), fill(template, seed=seed, people=options.people, **values))
        for template in build.commands.reset
        for values in (people if PERSONAL.search(template) else [{}])
    ]


def _draw(match: re.Match[str], rng: np.random.Generator) -> str:
    low, high = sorted(map(float, match.groups()))
    if "." in match[1] + match[2]:
        return f"{rng.uniform(low, high):.6f}"  # Unreal takes no exponent
    return str(rng.integers(int(low), int(high), endpoint=True))


def _starting_places(build: Build, options: Options, rng: np.random.Generator) -> np.ndarray:
    """Random positions `[people, 2]` clear of each other and of pillars, or as clear as could be found."""
    radius = build.start_radius or 0.9 * SCENES[options.scene].half_width
    taken = np.array(options.pillars, float).reshape(-1, 3)  # x, y and radius
    for _ in range(options.people):
        angles, distances = rng.uniform(0, 2 * np.pi, TRIES), radius * np.sqrt(rng.random(TRIES))
        tried = distances[:, None] * np.stack([np.cos(angles), np.sin(angles)], -1)
        gaps = np.linalg.norm(tried[:, None] - taken[:, :2], axis=-1) - taken[:, 2]
        best = gaps.min(1, initial=BODY_RADIUS).argmax()  # the first with room enough
        taken = np.vstack([taken, [*tried[best], BODY_RADIUS]])
    return taken[-options.people :, :2]
