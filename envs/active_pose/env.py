"""The active-pose env: one simulator per env, and one pose CNN for them all."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from gymnasium import spaces

from marl.devices.context import context
from marl.envs.active_pose import flight
from marl.envs.active_pose.belief import Belief
from marl.envs.active_pose.features import observe, true_state
from marl.envs.active_pose.pose_net import WEIGHTS, PoseNet
from marl.envs.active_pose.stage import Shot, Stage
from marl.envs.active_pose.vision import compile_now
from marl.envs.batched import BatchedEnv, Observation, Step
from marl.errors import ConfigError, MarlError
from marl.perception.loading import load_model


class ActivePose(BatchedEnv):
    """Cameras start on a ring, where the `fixed` baseline stays. docs/active-pose.md describes the task.

    With `factored_actions` a move is three choices of three, which PPO learns sooner; without, one of 27.
    """

    def __init__(
        self,
        cameras: int = 3,
        people: int = 7,
        episode_steps: int = 500,
        observed_people: int = 3,
        factored_actions: bool = False,
        ring_radius: float = 350.0,
        ring_height: float = 300.0,
        weights: str | os.PathLike[str] = WEIGHTS,
    ) -> None:
        for name, value, kind, low, high in [
            ("cameras", cameras, int, 2, 5),
            ("people", people, int, 1, 20),
            ("episode_steps", episode_steps, int, 1, 10**6),
            ("observed_people", observed_people, int, 0, 19),
            ("ring_radius", ring_radius, int | float, 100, flight.REACH),
            ("ring_height", ring_height, int | float, flight.LOWEST, flight.HIGHEST),
        ]:
            if not (isinstance(value, kind) and low <= value <= high):
                noun = "a whole number" if kind is int else "a number"
                raise ConfigError(f"env_config.{name} must be {noun} from {low} to {high}, not {value!r}.")
        here = context()
        self.num_envs = here.num_envs
        self.possible_agents = [f"camera_{id}" for id in range(cameras)]
        self._people, self._others, self._episode_steps = people, observed_people, episode_steps
        self._ring = flight.ring(cameras, ring_radius, ring_height)
        self._belief = Belief.initial(self.num_envs, self._ring, people)
        self._time = np.zeros(self.num_envs, int)
        self.observation_space = spaces.Box(-np.inf, np.inf, observe(self._belief, self._others).shape[2:])
        self.action_space = spaces.MultiDiscrete([3, 3, 3]) if factored_actions else spaces.Discrete(27)
        self._model = load_model(PoseNet, weights)
        compile_now()
        self._stages = [Stage(cameras, people) for _ in range(self.num_envs)]

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        failed: dict[int, Exception] = {}
        for index, seed in zip(indices.tolist(), seeds, strict=True):
            with _noting(failed, index):
                self._stages[index].reset(seed)
        belief = Belief.initial(len(indices), self._ring, self._people)
        for _ in range(2):  # find the target, then look at it
            joints = self._look(indices.tolist(), belief, failed, advance=False)
            belief.velocities[:] = 0
            belief.aim()
        self._belief.put(indices, belief)
        self._time[indices] = 0
        return Observation(observe(belief, self._others), true_state(belief, joints), failed=failed)

    def step(self, actions: np.ndarray) -> Step:
        belief = self._belief
        moves = flight.MOVES[actions @ [9, 3, 1] if self.action_space.shape else actions]
        belief.positions = flight.fly(belief.positions, belief.angles[..., 1], moves)
        belief.aim()
        failed: dict[int, Exception] = {}
        joints = self._look(range(self.num_envs), belief, failed, advance=True)
        belief.aim()
        self._time += 1
        errors = np.linalg.norm(belief.joints - joints, axis=-1)  # [E, J], in cm
        return Step(
            Observation(observe(belief, self._others), true_state(belief, joints), failed=failed),
            reward=(1 - 2 * errors**2 / (errors**2 + 100)).mean(1),
            terminated=np.zeros(self.num_envs, bool),
            truncated=self._time >= self._episode_steps,
            metrics={"mpjpe_mm": 10 * errors.mean(1), "lost_joints": belief.lost.mean(1)},
        )

    def baselines(self) -> Mapping[str, Callable[[Observation], np.ndarray]]:
        stay = np.zeros((self.num_envs, len(self.possible_agents), *(self.action_space.shape or ())), int)
        return {"fixed": lambda observation: stay}

    def restart(self, index: int) -> None:
        self._stages[index].close()
        self._stages[index] = Stage(len(self.possible_agents), self._people)

    def close(self) -> None:
        for stage in self._stages:
            stage.close()

    def _look(
        self, indices: Sequence[int], belief: Belief, failed: dict[int, Exception], advance: bool
    ) -> np.ndarray:
        """Updates `belief` from new frames, and returns the true joints. An env in `failed` sees nothing."""
        waits, shots = {}, [Shot([], np.zeros_like(belief.boxes[0]), belief.joints[0])] * len(indices)
        for row, index in enumerate(indices):
            if index not in failed:
                with _noting(failed, index):
                    waits[row] = self._stages[index].shoot(belief.positions[row], belief.angles[row], advance)
        for row, wait in waits.items():
            with _noting(failed, indices[row]):
                shots[row] = wait()
        belief.update([shot.frames for shot in shots], np.array([shot.boxes for shot in shots]), self._model)
        return np.array([shot.joints for shot in shots])


@contextmanager
def _noting(failed: dict[int, Exception], index: int) -> Iterator[None]:
    try:
        yield
    except MarlError as error:  # a lost simulator, or a missed deadline
        failed[index] = error
