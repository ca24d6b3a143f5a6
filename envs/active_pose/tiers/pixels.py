"""The real task: one simulator for each env, and one pose model for them all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from marl.envs.active_pose.options import Options
from marl.envs.active_pose.tiers.base import Failures, Sighting
from marl.envs.active_pose.tiers.stage import Shot, Stage
from marl.envs.active_pose.vision.finder import Finder
from marl.errors import MarlError


class PixelTier:
    def __init__(self, options: Options, places: range) -> None:
        self._options, self._places, self.finder = options, places, Finder(options)
        with ExitStack() as undo:
            self.stages = []
            undo.callback(self.close)
            for place in places:
                self.stages.append(Stage(options, place))
            undo.pop_all()
        boxes, joints = np.zeros((options.cameras, options.people, 5)), np.zeros((len(options.joints), 3))
        self._blank = Shot([], [], boxes, joints, np.zeros((options.people, 3)))
        self.shots = [self._blank] * len(places)

    def reset(self, index: int, seed: int, failed: Failures) -> None:
        with _noting(failed, index):
            self.stages[index].reset(seed)

    def look(
        self, indices: list[int], positions: np.ndarray, angles: np.ndarray, advance: bool, failed: Failures
    ) -> Sighting:
        waits = {}
        for index in indices * advance:
            with _noting(failed, index):
                self.stages[index].begin_step()
        for row, index in enumerate(indices):
            self.shots[index] = self._blank
            if index not in failed:
                with _noting(failed, index):
                    waits[index] = self.stages[index].shoot(positions[row], angles[row], advance)
        for index, wait in waits.items():
            with _noting(failed, index):
                self.shots[index] = wait()
        frames, _, *arrays = zip(*(self.shots[index] for index in indices), strict=True)
        boxes, joints, people = map(np.array, arrays)
        return Sighting(boxes, self.finder(list(frames), boxes[:, :, 0]), joints, people)

    def frames(self, index: int) -> list[np.ndarray]:
        return self.shots[index].frames

    def restart(self, index: int) -> None:
        self.stages[index].close()
        self.stages[index] = Stage(self._options, self._places[index])

    def close(self) -> None:
        for stage in self.stages:
            stage.close()


@contextmanager
def _noting(failed: Failures, index: int) -> Iterator[None]:
    try:
        yield
    except MarlError as error:  # a lost simulator, or a missed deadline
        failed[index] = error
