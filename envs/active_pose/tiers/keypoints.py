"""The fast keypoint tier: the bundled crowd without rendering, with simulated pose model errors."""

import numpy as np

from marl.binaries.crowd_sim.crowd import JOINTS, Crowd
from marl.binaries.crowd_sim.scenes import SCENES
from marl.envs.active_pose import flight
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.tiers import calibration
from marl.envs.active_pose.tiers.base import ABSENT, Detections, Failures, Tier
from marl.envs.active_pose.tiers.error_model import describe
from marl.envs.active_pose.tiers.occlusion import cast_rays
from marl.envs.active_pose.vision.box_noise import with_noise
from marl.envs.active_pose.vision.triangulation import in_view, project
from marl.errors import ConfigError


class KeypointTier(Tier):
    """A tier that renders nothing. For a given seed, people walk as they do in the bundled simulator."""

    def __init__(self, options: Options, envs: int) -> None:
        if unknown := [name for name in options.joints if name not in JOINTS]:
            raise ConfigError(
                f"The keypoint tier's figures have no {', '.join(unknown)}. Leave those out of "
                "env_config.simulator.joints, or rename them in a list, so that they are not scored."
            )
        self._options, self._scored = options, [JOINTS.index(name) for name in options.joints]
        self._ground = SCENES[options.scene]._replace(pillars=tuple(options.pillars))
        self._errors = calibration.error_model(options)
        self._crowds: dict[int, Crowd] = {}
        self._rngs: dict[int, np.random.Generator] = {}
        for index in range(envs):
            self.reset(index, index, {})

    def reset(self, index: int, seed: int, failed: Failures) -> None:
        self._crowds[index] = Crowd(self._options.crowd_size(seed), seed, self._ground)
        self._rngs[index] = np.random.default_rng([seed, 1])

    def look(
        self, indices: list[int], positions: np.ndarray, angles: np.ndarray, advance: bool, failed: Failures
    ) -> Detections:
        options, crowds = self._options, [self._crowds[index] for index in indices]
        if advance:
            for crowd in crowds:
                crowd.step()
        bodies = np.full((len(crowds), options.people, len(JOINTS), 3), ABSENT)
        people, axes = np.full((len(crowds), options.people, 3), ABSENT), flight.view_axes(angles)
        for row, crowd in enumerate(crowds):
            bodies[row, : len(crowd.people)], people[row, : len(crowd.people)] = (
                crowd.joints,
                crowd.people[:, :3],
            )
        lens = (options.focal, *map(float, options.resolution))
        boxes, hidden = cast_rays(bodies, positions, axes, self._ground.pillar_array(), lens)
        rngs = [self._rngs[index] for index in indices]
        boxes = with_noise(boxes, rngs, options)
        viewed = in_view(joints := bodies[:, 0, self._scored], positions, axes)
        features = describe(viewed, hidden.take(self._scored, -1), boxes, angles[..., 0], options)
        uniform = np.array([rng.random(viewed.shape[1:3]) for rng in rngs])
        keypoints = (
            self._errors.current().draw(features, uniform) * options.focal / np.maximum(viewed[..., :1], 1)
        )
        keypoints[..., :2] += project(viewed, options)
        return Detections(boxes, keypoints, joints, people)
