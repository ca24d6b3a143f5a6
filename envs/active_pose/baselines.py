"""Scripted baselines. They use the same observations and actions as a learned policy."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from marl.envs.active_pose import features as f
from marl.envs.active_pose import flight
from marl.envs.active_pose.options import Formation, Greedy, Options
from marl.envs.active_pose.vision.belief import BODY_CENTRE
from marl.envs.batched import Observation

SEARCHED = Path(__file__).with_name("baselines.json")  # tuned, by scene and number of cameras
PERSON_HEIGHT = 1.75  # in metres, like all lengths here
Obstacles = tuple[np.ndarray, np.ndarray, np.ndarray | float]  # places, heights and widths
Seen = dict[str, np.ndarray]


def scripts(options: Options) -> dict[str, Callable[[Observation], np.ndarray]]:
    """The baselines by name, with their tuned parameters unless `options` overrides them."""
    by_cameras = json.loads(SEARCHED.read_text())[options.scene]
    searched = by_cameras.get(str(options.cameras), by_cameras["3"])
    rules = {
        "fixed": None,
        "formation": options.baselines.formation or Formation(**searched["formation"]),
        "greedy": options.baselines.greedy or Greedy(**searched["greedy"]),
    }
    return {name: partial(play, rule, options, flight.Controls(options)) for name, rule in rules.items()}


def play(
    rule: Formation | None, options: Options, controls: flight.Controls, observation: Observation
) -> np.ndarray:
    """Picks each camera's lowest-cost move. With no `rule`, cameras stay on the starting ring."""
    seen, own = observation.obs, observation.obs["own"]
    eye = np.concatenate([own[..., f.BEARING] * own[..., f.DISTANCE, None], own[..., f.HEIGHT, None]], -1)
    eyes, centre = _reachable(eye, own, options)
    if rule is None:  # move only if noise or a nearby person has pushed the camera off the ring
        radial = _length(eyes[..., :2] - centre) - options.ring_radius / 100
        off = radial**2 + (eyes[..., 2] - options.ring_height / 100) ** 2
        cost = off + (options.stride / 200) ** 2 * np.abs(flight.MOVES).sum(-1)
    else:
        ahead = rule.lead * own[:, :, None, f.TARGET_VELOCITY]
        level, height = eyes[..., :2] - ahead, eyes[..., 2]  # [E, C, moves], relative to the target
        cost = _out_of_formation(level, height, seen, rule, options) + _collisions(eyes, seen, options)
        if isinstance(rule, Greedy):
            cost += rule.dodge * _hidden(level, height, ahead, seen, rule)
    moves = flight.MOVES[cost.argmin(-1)]
    if options.aim == "learned":
        middle = np.full_like(eye[..., :1], BODY_CENTRE / 100)
        target = np.concatenate([own[..., f.TARGET_VELOCITY], middle], -1)
        turns = flight.aim(eye + moves * options.stride / 100, target)
        turns[..., 0] -= np.degrees(own[..., f.PITCH])
        moves = np.concatenate([moves, turns / flight.TURN], -1)
    return controls.actions(moves)


def _reachable(eye: np.ndarray, own: np.ndarray, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The position that each move leads to, and the position of the arena's centre."""
    eyes = eye[:, :, None] + flight.MOVES * options.stride / 100
    centre = (eye[..., :2] + own[..., f.CENTRE])[:, :, None]
    out = eyes[..., :2] - centre
    eyes[..., :2] = centre + out * np.minimum(options.reach / 100 / _length(out), 1)[..., None]
    eyes[..., 2] = eyes[..., 2].clip(options.lowest / 100, options.highest / 100)
    return eyes, centre


def _out_of_formation(
    level: np.ndarray, height: np.ndarray, seen: Seen, rule: Formation, options: Options
) -> np.ndarray:
    distance = _length(level)
    bearing, velocity = level / distance[..., None], seen["own"][..., f.TARGET_VELOCITY]
    gap = np.arccos((bearing @ seen["teammates"][..., f.BEARING].swapaxes(-1, -2)).max(-1).clip(-1, 1))
    facing = (bearing @ (velocity / _length(velocity)[..., None])[..., None])[..., 0]
    heights = (rule.height - rule.stagger * (np.arange(options.cameras) % 2))[:, None] / 100
    spacing = rule.spacing * (gap - rule.spread * 2 * np.pi / options.cameras) ** 2
    return (distance - rule.radius / 100) ** 2 + (height - heights) ** 2 + spacing - rule.front * facing


def _collisions(eyes: np.ndarray, seen: Seen, options: Options) -> np.ndarray | float:
    """The cost of flying into a pillar, which wastes a move."""
    if "pillars" not in seen:
        return 0.0
    pillars = seen["pillars"][:, :, None]
    gaps = _length(eyes[..., None, :2] - pillars[..., f.PLACE]) - pillars[..., f.RADIUS]
    return np.maximum(flight.CLEARANCE / 100 - gaps, 0).sum(-1)


def _hidden(level: np.ndarray, height: np.ndarray, ahead: np.ndarray, seen: Seen, rule: Greedy) -> np.ndarray:
    """An estimate of the fraction of the target that people and pillars would occlude."""
    people = seen["people"]
    velocities = people[..., f.VELOCITY] - seen["own"][:, :, None, f.TARGET_VELOCITY]
    walkers = people[..., f.PLACE] + rule.foresight * velocities
    tops = np.where(people.any(-1), PERSON_HEIGHT, 0.0)
    obstacles: list[Obstacles] = [(walkers, tops, rule.width / 100)]
    if "pillars" in seen:
        pillars = seen["pillars"]
        widths = pillars[:, :, None, :, f.RADIUS] + rule.width / 200
        obstacles.append((pillars[..., f.PLACE] - ahead, np.full(pillars.shape[:3], 100.0), widths))
    distance, total = _length(level)[..., None], np.zeros_like(height)
    for places, tops, width in obstacles:
        along = level @ places.swapaxes(-1, -2) / distance**2  # [E, C, moves, obstacles]: 0 at the target
        beside = (level[..., ::-1] * [1, -1]) @ places.swapaxes(-1, -2) / distance
        share = (tops[:, :, None] - along * height[..., None]) / np.maximum(PERSON_HEIGHT * (1 - along), 1e-3)
        total += (((along > 0) & (along < 1)) * share.clip(0, 1) * np.exp(-((beside / width) ** 2))).sum(-1)
    return total


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2) + 1e-6
