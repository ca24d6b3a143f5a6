"""The active-pose env. docs/active-pose.md describes the task."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
from gymnasium import spaces

from marl.devices.context import context
from marl.envs.active_pose import baselines, drawing, flight, rewards, world_dynamics
from marl.envs.active_pose.features import observe, true_state
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.teaching import teacher
from marl.envs.active_pose.tiers.base import ABSENT, Failures, Tier
from marl.envs.active_pose.tiers.keypoints import KeypointTier
from marl.envs.active_pose.tiers.pixels import PixelTier
from marl.envs.active_pose.vision.belief import Belief
from marl.envs.batched import BatchedEnv, Observation, Step

logger = logging.getLogger("marl")
DRAWN_STEPS, FORGOTTEN_STEPS = 500, 10
LOST_CM = 40.0  # an estimate this far off means that the tracker has lost the target


class ActivePose(BatchedEnv):
    """A `BatchedEnv` in which flying cameras film one person in a crowd, to estimate their 3D pose.

    Each camera is an agent. The reward is the accuracy of the pose triangulated from their 2D keypoints.
    Evaluation envs always use rendered frames, whatever the `tier`.

    Args:
        **config: The `env_config` of `active-pose`, such as `scene`, `cameras`, `people` and `tier`.
    """

    def __init__(self, **config: object) -> None:
        self._options = options = Options.check(config, "env_config.")
        here = context()
        self.num_envs = envs = here.num_envs
        self.possible_agents = [f"camera_{id}" for id in range(options.cameras)]
        self._controls, self._belief = flight.Controls(options), Belief.initial(envs, options)
        seen, self._viewpoints = observe(self._belief, options)
        self.action_space = self._controls.space
        self.observation_space = spaces.Dict(
            [(name, spaces.Box(-np.inf, np.inf, part.shape[2:])) for name, part in seen.items()]
        )
        self.auxiliary_targets = {
            **(world_dynamics.declare(options) if options.world_dynamics else {}),
            **(teacher.declare(options) if options.teacher else {}),
        }
        self._teacher = teacher.Teacher(options) if options.teacher and not here.evaluation else None
        self._subsets = rewards.coalitions(options.cameras)[0 if options.ctcr else -1 :]
        self._time, self._errors = np.zeros(envs, int), np.zeros((envs, DRAWN_STEPS))
        self._joints, self._people = self._belief.joints.copy(), self._belief.places.copy()  # the truth
        self._capture_angles = self._belief.angles.copy()  # angles when the frames were taken
        self._noise_rngs = [np.random.default_rng(0)] * envs
        self.stand_in = options.tier == "keypoints" and not here.evaluation
        first = max(here.runner_index - 1, 0) * (here.runner_envs or envs) + here.env_index
        places = range(first, first + envs)  # indices among all the run's envs
        self._tier: Tier = KeypointTier(options, envs) if self.stand_in else PixelTier(options, places)
        with ExitStack() as undo:
            undo.callback(self.close)
            # This first reset also triggers JIT compilation, which must not count against a step's timeout.
            if failed := self.reset(np.arange(1), [0]).failed:
                raise failed[0]
            undo.pop_all()
        if self._teacher:
            self._teacher.costs(self._belief.positions[:, :, None], self._joints, self._people)
        if (options.simulator or options.detector) and not self._belief.visible[0].any():
            means = "with the detector" if options.detector else "in its object mask"
            logger.warning(f"No camera sees anyone {means}. Look at the picture from `marl check`.")

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        failed: Failures = {}
        for index, seed in zip(indices.tolist(), seeds, strict=True):
            self._tier.reset(index, seed, failed)
            self._noise_rngs[index] = np.random.default_rng([seed, 2])
        belief = Belief.initial(len(indices), self._options)
        for _ in range(2):  # find the target, then look at it
            self._look(indices, belief, failed, advance=False)
            belief.velocities[:] = belief.swings[:] = 0
            belief.aim()
        self._belief.put(indices, belief)
        self._time[indices] = 0
        seen, self._viewpoints = observe(self._belief, self._options)
        state = true_state(belief, self._joints[indices])
        return Observation({name: part[indices] for name, part in seen.items()}, state, failed=failed)

    def step(self, actions: np.ndarray) -> Step:
        options, belief, everyone = self._options, self._belief, np.arange(self.num_envs)
        before, viewpoints = copy.copy(belief), self._viewpoints  # steps replace arrays, never mutate them
        self._move(self._controls.commands(actions))
        failed: Failures = {}
        poses = self._look(everyone, belief, failed, advance=True)
        if options.aim == "rule":
            belief.aim()
        errors = np.linalg.norm(poses - self._joints[:, None], axis=-1)  # [E, subsets, J], in cm
        near_person, near_camera = flight.violations(belief.positions, self._people, options)
        values = rewards.accuracy(errors)
        reward = rewards.ctcr(values, options.cameras) if options.ctcr else values
        reward = reward - options.violation_penalty * (1.0 * near_person + near_camera)
        shares = {"lost_joints": belief.lost, "near_person": near_person, "near_camera": near_camera}
        metrics = rewards.scores(errors[:, -1]) | {name: each.mean(1) for name, each in shares.items()}
        if options.detector:
            metrics["lost_target"] = (
                np.linalg.norm((belief.places - self._people)[:, 0, :2], axis=-1) > LOST_CM
            )
        self._errors[everyone, self._time % DRAWN_STEPS] = metrics["mpjpe_mm"]
        self._time += 1
        seen, self._viewpoints = observe(belief, options)
        targets = world_dynamics.targets(before, belief, viewpoints, reward) if options.world_dynamics else {}
        if self._teacher:
            flown = belief.positions, before.angles[..., 1], belief.commands
            targets |= self._teacher.targets(*flown, self._joints, self._people)
        observation = Observation(seen, true_state(belief, self._joints), failed=failed)
        terminated, truncated = np.zeros(self.num_envs, bool), self._time >= options.episode_steps
        return Step(observation, reward, terminated, truncated, metrics=metrics, targets=targets)

    def baselines(self) -> Mapping[str, Callable[[Observation], np.ndarray]]:
        return baselines.scripts(self._options)

    def render(self, index: int) -> np.ndarray:
        now = self._time[index]
        errors = self._errors[index, np.arange(max(now - DRAWN_STEPS, 0), now) % DRAWN_STEPS].tolist()
        belief = copy.copy(self._belief)
        belief.angles = self._capture_angles
        truth = self._joints[index], self._people[index]
        return drawing.picture(belief, index, self._tier.frames(index), *truth, errors, self._options)

    def restart(self, index: int) -> None:
        self._tier.restart(index)

    def close(self) -> None:
        self._tier.close()

    def _move(self, commands: np.ndarray) -> None:
        options, belief = self._options, self._belief
        if options.action_noise:
            noise = np.array([rng.normal(size=commands.shape[1:]) for rng in self._noise_rngs])
            commands += options.action_noise * noise
        belief.commands = commands + options.action_smoothing * (belief.commands - commands)
        moves, turns = belief.commands[..., :3], belief.commands[..., 3:]
        expected = belief.places + belief.velocities
        if options.fewest_people or options.detector:  # a row may be an absent person
            expected = np.where(belief.unseen[..., None] > FORGOTTEN_STEPS, ABSENT, expected)
        belief.positions = flight.fly(belief.positions, belief.angles[..., 1], moves, expected, options)
        if options.aim == "rule":
            belief.aim()
        else:
            belief.angles = flight.turn(belief.angles, turns)

    def _look(self, indices: np.ndarray, belief: Belief, failed: Failures, advance: bool) -> np.ndarray:
        """Captures the views, updates `belief`, and returns the pose triangulated from each camera subset."""
        detections = self._tier.look(indices.tolist(), belief.positions, belief.angles, advance, failed)
        self._joints[indices], self._capture_angles[indices] = detections.joints, belief.angles
        self._people[indices, :, :2] = detections.people[..., :2]
        smoothing = self._options.pose_smoothing if advance else 0
        return belief.update(detections.boxes, detections.keypoints, self._subsets, self._options, smoothing)
