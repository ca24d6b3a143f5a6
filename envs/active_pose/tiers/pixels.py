"""The pixel tier: one simulator per env, and one pose model shared by all of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from marl.envs.active_pose.options import Options
from marl.envs.active_pose.tiers.base import Detections, Failures, Tier
from marl.envs.active_pose.tiers.driver import Capture, Driver
from marl.envs.active_pose.vision.box_noise import with_noise
from marl.envs.active_pose.vision.detector import PersonDetector
from marl.envs.active_pose.vision.estimator import PoseEstimator
from marl.envs.active_pose.vision.tracker import Tracker
from marl.errors import MarlError


class PixelTier(Tier):
    """A tier that runs the pose model on simulators' frames. `places` are its envs' indices in the run."""

    def __init__(self, options: Options, places: range) -> None:
        self._options, self._places, self.estimator = options, places, PoseEstimator(options)
        self._detector = PersonDetector(options.detector, options.resolution) if options.detector else None
        self._trackers: dict[int, Tracker] = {}
        self._rngs = [np.random.default_rng(0)] * len(places)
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
        self._trackers.pop(index, None)
        self._rngs[index] = np.random.default_rng([seed, 5])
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
        if self._detector:
            self._detect(self._detector, indices, positions, angles, boxes)
        else:
            boxes = with_noise(boxes, [self._rngs[index] for index in indices], self._options)
        return Detections(boxes, self.estimator(list(frames), boxes[:, :, 0]), joints, people)

    def frames(self, index: int) -> list[np.ndarray]:
        return self.captures[index].frames

    def restart(self, index: int) -> None:
        self.drivers[index].close()
        self.drivers[index] = Driver(self._options, self._places[index])

    def close(self) -> None:
        for driver in self.drivers:
            driver.close()

    def _detect(
        self,
        detector: PersonDetector,
        indices: list[int],
        positions: np.ndarray,
        angles: np.ndarray,
        boxes: np.ndarray,
    ) -> None:
        """Fills `boxes` from the detector. The tracker gets the target's true position once per episode."""
        shown = [(row, index) for row, index in enumerate(indices) if self.frames(index)]
        found = iter(detector([frame for _, index in shown for frame in self.frames(index)]) if shown else [])
        for row, index in shown:
            capture = self.captures[index]
            if index not in self._trackers:
                self._trackers[index] = Tracker(self._options, capture.joints.mean(0))
            own = [next(found) for _ in capture.frames]
            boxes[row] = self._trackers[index](capture.frames, own, positions[row], angles[row])


@contextmanager
def _noting(failed: Failures, index: int) -> Iterator[None]:
    try:
        yield
    except MarlError as error:  # a lost simulator, or a missed deadline
        failed[index] = error
