"""The `perception` model on a runner, through which the frames of all its envs go as one batch."""

import math
import time
from typing import NamedTuple

import numpy as np

from marl.config.settings import Settings
from marl.devices.context import Context, entered
from marl.errors import ConfigError, MarlError, WeightsError
from marl.perception.loading import load_model
from marl.perception.model import LocalModel
from marl.processes import events
from marl.runs.perception import extractor_factory, tuned_parameters
from marl.sampling.monitor import RunnerMonitor
from marl.sampling.opponents import Weights

SHOWN_FRAMES = 4  # of each kind
MOST_DRIFT = 0.1  # of a frame's features between two batches, as a share of their norm


class PerceptionReport(NamedTuple):
    """What `marl check` tells of the model."""

    name: str
    device: str
    milliseconds: float  # for one frame
    shapes: list[tuple[list[int], list[int], list[int]]]  # of each kind of frame, its input and its features
    picture: np.ndarray  # some of the model's inputs side by side, before they are normalised

    def describe(self) -> str:
        """The cost and the shapes, in a few sentences."""
        text = (
            f"{self.name} takes {self.milliseconds:.2f} ms a frame on {self.device}, which the steps include."
        )
        for frame, size, features in self.shapes:
            before, given, after = ("x".join(map(str, each)) for each in (frame, size, features))
            text += f" A {before} frame goes in at {given}, and gives {after} features"
            text += f" ({4 * math.prod(features) / 1024:,.1f} KB)."
            if math.prod(size) > 2 * math.prod(frame[:2]):
                text += " A smaller perception.size would cost less."
        return text


class RunnerPerception:
    """A runner's model, wherever it is loaded. Its calls have the deadline of a step."""

    def __init__(self, settings: Settings, here: Context, monitor: RunnerMonitor) -> None:
        assert settings.perception
        self._settings = own = settings.perception
        monitor.timer.start("loading `perception`", monitor.watchdog.start_s, "start_timeout_s")
        try:
            with entered(here):
                factory = extractor_factory(own, settings.resize_images)
                self._model = load_model(factory, own.weights, half=own.half)
        except WeightsError as error:
            raise ConfigError(f"perception: {error}") from error
        finally:
            monitor.timer.stop()
        self._call = monitor.timed("the model of `perception`", self._model)
        self._latest: dict[tuple[object, ...], tuple[np.ndarray, float, float]] = {}  # by kind of frame
        self._frames, self._seconds, self._is_checked = 0, 0.0, False

    def __call__(self, frames: np.ndarray, low: float, high: float) -> np.ndarray:
        """The features of frames `[B, H, W, channels]`, whose values run from `low` to `high`."""
        start = time.perf_counter()
        features = self._call(frames, low, high)
        self._frames, self._seconds = self._frames + len(frames), self._seconds + time.perf_counter() - start
        self._latest[frames.shape[1:], low, high] = frames, low, high
        return features

    def feature_shape(self, frame: np.ndarray, low: float, high: float) -> list[int]:
        """The shape of one frame's features. Refuses a model that cannot take such frames."""
        crop, (height, width) = self._settings.crop, frame.shape[:2]
        if crop and (crop[1] > height or crop[3] > width):
            raise ConfigError(f"perception.crop={crop} reaches outside a frame of {height}x{width} pixels.")
        try:
            features = self._call(np.stack([frame] * 2), low, high)
        except MarlError:
            raise
        except Exception as error:
            size = ", ".join(map(str, self._call(frame[None], low, high, show=True).shape[2:]))
            raise ConfigError(
                f"perception: {self._settings.model} failed on float pictures [batch, 3, {size}]. "
                f"{events.cause_of(error)} If it needs another size, set perception.size."
            ) from error
        if len(features) != 2 or not features.size:
            raise ConfigError(
                f"perception: for 2 frames the model gave {list(features.shape)}. It must give a row of "
                "features for each; choose another perception.layer."
            )
        if not self._is_checked:
            self._is_checked = True
            self._check_rows(frame, low, high)
        return list(features.shape[1:])

    def take_weights(self, weights: Weights) -> None:
        """Loads any fine-tuned parameters among the groups' weights."""
        if parameters := tuned_parameters(weights):
            assert isinstance(self._model, LocalModel)
            self._model.set_parameters(parameters)

    def report(self) -> PerceptionReport:
        """What the model has cost so far, and its latest inputs."""
        shapes, pictures = [], []
        for frames, low, high in self._latest.values():
            shown = self._call(frames[:SHOWN_FRAMES], low, high, show=True).transpose(0, 2, 3, 1)
            features = self.feature_shape(frames[0], low, high)
            shapes.append((list(frames.shape[1:]), list(shown.shape[1:3]), features))
            pictures += list((255 * np.nan_to_num(shown)).round().astype(np.uint8))
        height = max(map(len, pictures))
        picture = np.hstack([np.pad(each, [(0, height - len(each)), (0, 2), (0, 0)]) for each in pictures])
        milliseconds = 1000 * self._seconds / self._frames
        return PerceptionReport(
            self._settings.model, self._model.device, milliseconds, shapes, picture[:, :-2]
        )

    def _check_rows(self, frame: np.ndarray, low: float, high: float) -> None:
        """Reports a model that gives one frame other features beside a brighter one.

        It is not refused: a model that quantises each batch as a whole may drift as far, and still serve.
        """
        noise = np.random.default_rng(0).random(frame.shape)
        dim, bright = ((low + share * (high - low) * noise).astype(frame.dtype) for share in (0.25, 1))
        first, again = (self._call(np.stack([dim, other]), low, high)[0] for other in (dim, bright))
        if np.linalg.norm(again - first) > MOST_DRIFT * np.linalg.norm(first):
            events.report(
                "features_vary",
                f"{self._settings.model} gives the same frame other features in another batch, so a policy "
                "will see differently once it is trained. Call .eval() before you trace or export a model, "
                "and normalise each picture by itself.",
            )
