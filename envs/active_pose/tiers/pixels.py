"""The real task: one simulator for each env, and one pose model for them all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from marl.envs.active_pose.options import Options
from marl.envs.active_pose.tiers.base import Detections, Failures, Tier
from marl.envs.active_pose.tiers.driver import Capture, Driver
from marl.envs.active_pose.vision.estimator import PoseEstimator
from marl.errors import MarlError


class PixelTier(Tier):
    """A tier that runs the pose model on simulators' frames. `places` are its envs' among the run's."""

    def __init__(self, options: Options, places: range) -> None:
        self._options, self._places, self.estimator = options, places, PoseEstimator(options)
        with ExitStack() as undo:
            self.drivers = []
            undo.callback(self.close)
            for place in places:
                self.drivers.append(Driver(options, place))
            undo.pop_all()
        boxes, joints = np.zeros((options.cameras, options.people, 5)), np.zeros((len(options.joints), 3))
        self._blank = Capture([], [], boxes, joints, np.zeros((options.people, 3)))
        self.captures = [self._blank] * len(places)

    def reset(self, index: int, seed: int, failed: Failures) -> None:
        with _noting(failed, index):
            self.drivers[index].reset(seed)

    def look(
        self, indices: list[int], positions: np.ndarray, angles: np.ndarray, advance: bool, failed: Failures
    ) -> Detections:
        waits = {}
        if advance:
            for index in indices:
                with _noting(failed, index):
                    self.drivers[index].begin_step()
        for row, index in enumerate(indices):
            self.captures[index] = self._blank
            if index not in failed:
                with _noting(failed, index):
                    waits[index] = self.drivers[index].capture(positions[row], angles[row], advance)
        for index, wait in waits.items():
            with _noting(failed, index):
                self.captures[index] = wait()
        frames, _, *arrays = zip(*(self.captures[index] for index in indices), strict=True)
        boxes, joints, people = map(np.array, arrays)
        return Detections(boxes, self.estimator(list(frames), boxes[:, :, 0]), joints, people)

    def frames(self, index: int) -> list[np.ndarray]:
        return self.captures[index].frames

    def restart(self, index: int) -> None:
        self.drivers[index].close()
        self.drivers[index] = Driver(self._options, self._places[index])

    def close(self) -> None:
        for driver in self.drivers:
            driver.close()


@contextmanager
def _noting(failed: Failures, index: int) -> Iterator[None]:
    try:
        yield
    except MarlError as error:  # a lost simulator, or a missed deadline
        failed[index] = error
