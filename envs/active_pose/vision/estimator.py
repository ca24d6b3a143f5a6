"""From frames and boxes to keypoints, by the bundled CNN or by the user's own pose model."""

import re

import numpy as np

from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision.belief import MIN_CONFIDENCE
from marl.envs.active_pose.vision.crops import cut_crop
from marl.envs.active_pose.vision.pose_net import CROP, MARGIN, WEIGHTS, PoseNet
from marl.envs.registry import find_callable
from marl.errors import ConfigError, MarlError
from marl.perception import batches
from marl.perception.formats import HUB
from marl.perception.loading import load_model
from marl.processes.events import cause_of

SURE_ERROR = 0.01  # in crop heights: what a score of 1 is taken to mean
HOPELESS = 10.0  # likewise, for a score that is too low to use


class PoseEstimator:
    """Finds the target's 2D joints in each camera's frame."""

    def __init__(self, options: Options) -> None:
        self._spec = spec = options.pose_model
        self._scored = [options.found_joints.index(name) for name in options.joints]
        self.size, self.margin = (spec.input_size, spec.margin) if spec.model else ((CROP, CROP), MARGIN)
        if not spec.model:
            self._model = load_model(PoseNet, spec.weights or WEIGHTS)
            return
        is_code = callable(spec.model) or re.fullmatch(rf"(?!{HUB})[\w.]+:[\w.]+", spec.model)
        source = find_callable(spec.model, "env_config.pose_model.model") if is_code else spec.model
        self._model = load_model(source, spec.weights)
        try:
            self._find(np.zeros((2, *self.size[::-1], 4), np.uint8))
        except MarlError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The pose model does not take a float32 batch of shape {[2, 3, *self.size[::-1]]}. See that "
                f"env_config.pose_model.input_size is its width and height. {cause_of(error)}"
            ) from error

    def __call__(self, frames: list[list[np.ndarray]], boxes: np.ndarray) -> np.ndarray:
        """`[E, C, J, 3]`: x, y and expected error in pixels, within the target's `boxes` `[E, C, 5]`."""
        seen, (width, height) = boxes[..., 4] > 0, self.size
        crops, places = np.zeros((*seen.shape, height, width, 4), np.uint8), np.zeros((*seen.shape, 1, 3))
        for env, camera in np.argwhere(seen).tolist():
            frame, box = frames[env][camera], boxes[env, camera]
            crops[env, camera], places[env, camera] = cut_crop(frame, box, self.size, self.margin)
        # One batch for every camera of every env; a fixed size lets the backend keep its plan.
        found = self._find(crops.reshape(-1, height, width, 4))[:, self._scored]
        found = found.reshape(*seen.shape, -1, 3) * places[..., 2:]
        found[..., :2] += places[..., :2]
        return found

    def _find(self, crops: np.ndarray) -> np.ndarray:
        """`[B, J, 3]`: x, y and expected error, in crop heights."""
        spec, (width, height) = self._spec, self.size
        if not spec.model:
            return self._model(crops)
        pixels = crops[..., 2::-1] if spec.channels == "rgb" else crops[..., :3]
        mean, std = (255 * np.array(each, np.float32) for each in (spec.mean, spec.std))
        output = self._chosen(self._model(((pixels - mean) / std).transpose(0, 3, 1, 2)))
        if output.ndim == 4:
            places, scores = peaks(output)
        else:
            places = output[..., :2] / (self.size if spec.coordinates == "pixels" else 1)
            scores = output[..., 2] if output.shape[-1] == 3 else np.ones(output.shape[:2])
        errors = np.where(scores > MIN_CONFIDENCE, SURE_ERROR / scores.clip(MIN_CONFIDENCE, 1), HOPELESS)
        return np.concatenate([places * [width / height, 1], errors[..., None]], -1)

    def _chosen(self, outputs: batches.Nested) -> np.ndarray:
        spec, count = self._spec, len(self._spec.joints)
        try:
            leaves = batches.leaves(outputs if spec.output is None else outputs[spec.output])
        except (KeyError, IndexError, TypeError):
            message = f"env_config.pose_model.output: the model has no output {spec.output!r}."
            raise ConfigError(message) from None
        arrays = [each for each in leaves if isinstance(each, np.ndarray)]
        for each in arrays:
            if each.shape[1:2] == (count,) and (each.ndim == 4 or each.shape[2:] in ((2,), (3,))):
                return each
        raise ConfigError(
            f"env_config.pose_model.joints names {count} joints, so the model must give heatmaps "
            f"[B, {count}, h, w] or keypoints [B, {count}, 2 or 3]. "
            f"It gave {[list(each.shape) for each in arrays]}."
        )


def peaks(heatmaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each map's peak as fractions `[B, J, 2]` of its sides, and the peak's height `[B, J]`.

    A parabola through the logarithms of three cells finds a Gaussian's peak exactly.
    """
    height, width = heatmaps.shape[2:]
    flat = heatmaps.reshape(-1, height * width)
    maps, best = np.arange(len(flat)), flat.argmax(1)
    places = []
    for cell, side, stride in ((best % width, width, 1), (best // width, height, width)):
        step = np.where((cell > 0) & (cell < side - 1), stride, 0)
        before, top, after = (np.log(flat[maps, best + by].clip(1e-9)) for by in (-step, 0, step))
        offset = (after - before) / np.maximum(2 * (2 * top - before - after), 1e-9)
        places.append((cell + 0.5 + offset) / side)
    return np.stack(places, -1).reshape(*heatmaps.shape[:2], 2), flat[maps, best].reshape(heatmaps.shape[:2])
