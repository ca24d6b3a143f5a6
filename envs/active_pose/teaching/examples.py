"""Collects the teacher's training data: the 3D errors of cameras at random positions."""

import itertools
from contextlib import closing

import numpy as np
from numpy.random import Generator

from marl.envs.active_pose import flight
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.teaching.view_model import Examples
from marl.envs.active_pose.teaching.views import describe_views
from marl.envs.active_pose.tiers.base import Failures
from marl.envs.active_pose.tiers.calibration import CAMERAS, EPISODE, for_measuring, require_views
from marl.envs.active_pose.tiers.pixels import PixelTier
from marl.envs.active_pose.vision.belief import Belief
from marl.envs.active_pose.vision.triangulation import in_view, project
from marl.processes import watchdog

VIEWS = 2  # the teacher uses this many times `calibration_views`
SIMULATORS = 3  # bundled simulators, which render while the pose model runs
WORST_CM = 50.0


def measure(options: Options) -> Examples:
    """Places five cameras at random on each step, and scores every subset of size `options.cameras`."""
    teams = np.array(list(itertools.combinations(range(CAMERAS), options.cameras)))
    subsets = np.append((2**teams).sum(1), 2**CAMERAS - 1)
    options, rng = for_measuring(options), np.random.default_rng(0)
    envs, rows = list(range(1 if options.simulator else SIMULATORS)), []
    pillars, belief = np.array(options.pillars, float).reshape(-1, 3), Belief.initial(len(envs), options)
    failed: Failures = {}
    with closing(PixelTier(options, range(len(envs)))) as tier:
        for step in range(-(-VIEWS * options.calibration_views // (CAMERAS * len(envs)))):
            watchdog.progress()  # a slow build may need longer than start_timeout_s
            if step % EPISODE == 0:
                for env in envs:
                    tier.reset(env, step + env, failed)
                joints = tier.look(envs, belief.positions, belief.angles, False, failed).joints
                middle = before = joints.mean(1, keepdims=True)
            belief.joints, belief.places[:, :1] = joints, middle
            belief.positions = _random_places(2 * middle - before, options, rng)
            belief.angles = flight.aim(belief.positions, 2 * middle - before)
            boxes, keypoints, joints, people = tier.look(envs, belief.positions, belief.angles, True, failed)
            if failed:
                raise next(iter(failed.values()))
            before, middle = middle, joints.mean(1, keepdims=True)
            poses = belief.update(boxes, keypoints, subsets, options, 0)[:, :-1]
            viewed = in_view(joints, belief.positions, flight.view_axes(belief.angles))
            off = np.linalg.norm(keypoints[..., :2] - project(viewed, options), axis=-1)
            off = np.where(boxes[:, :, :1, 4] > 0, off * viewed[..., 0] / options.focal, WORST_CM)
            errors = off, np.linalg.norm(poses - joints[:, None], axis=-1)
            rows.append((
                describe_views(joints, people, pillars, belief.positions),
                directions(belief.positions, middle),
                *(each.clip(0.1, WORST_CM) for each in errors),
            ))  # fmt: skip
    features, bearings, view_errors, team_errors = map(np.concatenate, zip(*rows, strict=True))
    require_views(int((view_errors < WORST_CM).any(-1).sum()))
    return Examples(features, bearings, view_errors, team_errors, teams)


def directions(eyes: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Unit vectors from the target to the `eyes`."""
    offsets = eyes - target
    return offsets / (np.sqrt(np.einsum("...i,...i", offsets, offsets))[..., None] + 1e-9)


def _random_places(target: np.ndarray, options: Options, rng: Generator) -> np.ndarray:
    """Random positions `[E, CAMERAS, 3]`: mostly in the useful range, and sometimes anywhere."""
    shape, span = (len(target), CAMERAS), options.highest - options.lowest
    wide = rng.random(shape) < 0.15
    distance = rng.lognormal(np.log(205), np.where(wide, 0.8, 0.27))
    bearing = (np.arange(CAMERAS) + rng.random(shape) + CAMERAS * rng.random((len(target), 1))) / CAMERAS
    level = np.stack([np.cos(2 * np.pi * bearing), np.sin(2 * np.pi * bearing)], -1) * distance[..., None]
    height = options.highest - span * rng.uniform(-0.1, np.where(wide, 1, 0.6))
    return flight.confine(np.concatenate([target[..., :2] + level, height[..., None]], -1), options)
