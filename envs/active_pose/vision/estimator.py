"""From frames and boxes to keypoints, by the bundled CNN or by the user's own pose model."""

import numpy as np

from marl.envs.active_pose.options import Options
from marl.envs.active_pose.vision import decoders, user_models
from marl.envs.active_pose.vision.belief import MIN_CONFIDENCE
from marl.envs.active_pose.vision.crops import cut_crop
from marl.envs.active_pose.vision.pose_net import CROP, MARGIN, WEIGHTS, PoseNet
from marl.errors import ConfigError, MarlError
from marl.perception import batches
from marl.perception.loading import load_model
from marl.processes.events import cause_of

SURE_ERROR = 0.01  # the error assumed for a score of 1, in crop heights
HOPELESS = 10.0  # the error assumed for a score that is too low to use
KEY = "env_config.pose_model"


class PoseEstimator:
    """Finds the target's 2D joints in each camera's frame."""

    def __init__(self, options: Options) -> None:
        self._spec = spec = options.pose_model
        self._scored = [options.found_joints.index(name) for name in options.joints]
        self.size, self.margin = (spec.input_size, spec.margin) if spec.model else ((CROP, CROP), MARGIN)
        if not spec.model:
            self._model = load_model(PoseNet, spec.weights or WEIGHTS)
            return
        self._model = user_models.load(spec, KEY)
        if self._model.name.startswith("VitPoseForPoseEstimation"):
            self._assume(inputs={"dataset_index": 0}, cells="udp")  # ViTPose+'s first expert is COCO's
        try:
            self._kind = self._chosen(self._run(np.zeros((2, *self.size[::-1], 4), np.uint8)))[0]
        except MarlError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The pose model does not take a float32 batch of shape {[2, 3, *self.size[::-1]]}. Check "
                f"that {KEY}.input_size is its width and height, and that `inputs` has its other inputs. "
                f"{cause_of(error)}"
            ) from error
        for key, kind in (("cells", "heatmaps"), ("coordinates", "keypoints")):
            if self._kind != kind and getattr(spec, key) != spec.fields()[key].default:
                raise ConfigError(
                    f"{KEY}.{key} is for a model that gives {kind}, but this gives {self._kind}."
                )
        if self._kind == "candidates":
            self._assume(mean=(0, 0, 0), std=(1, 1, 1))

    @property
    def sha256(self) -> str:
        """The digest of the model's weights."""
        return self._model.identity.sha256

    def __call__(self, frames: list[list[np.ndarray]], boxes: np.ndarray) -> np.ndarray:
        """`[E, C, J, 3]`: x, y and expected error in pixels, within the target's `boxes` `[E, C, 5]`."""
        seen, (width, height) = boxes[..., 4] > 0, self.size
        crops, places = np.zeros((*seen.shape, height, width, 4), np.uint8), np.zeros((*seen.shape, 1, 3))
        for env, camera in np.argwhere(seen).tolist():
            frame, box = frames[env][camera], boxes[env, camera]
            crops[env, camera], places[env, camera] = cut_crop(frame, box, self.size, self.margin)
        # One batch for every camera of every env; a fixed size lets the backend keep its plan.
        batch = crops.reshape(-1, height, width, 4)
        if self._spec.model:
            corners = boxes[..., :4].reshape(*seen.shape, 2, 2) - places[..., :2]
            found = self._find(batch, (corners * height / places[..., 2:].clip(1)).reshape(-1, 4))
        else:
            found = self._model(batch)
        found = found[:, self._scored].reshape(*seen.shape, -1, 3) * places[..., 2:]
        found[..., :2] += places[..., :2]
        return found

    def _assume(self, **settings: object) -> None:
        """Applies a known model family's defaults to the settings that the user did not give."""
        unset = {key: value for key, value in settings.items() if key not in self._spec.model_fields_set}
        self._spec = self._spec.model_copy(update=unset)

    def _run(self, crops: np.ndarray) -> batches.Nested:
        spec = self._spec
        more = {name: np.full(len(crops), value) for name, value in spec.inputs.items()}
        return self._model(user_models.prepared(crops, spec.channels, spec.mean, spec.std), **more)

    def _find(self, crops: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """`[B, J, 3]`: x, y and expected error, in crop heights. `boxes` are the target's, in the crops."""
        spec, (width, height) = self._spec, self.size
        kind, (output, *more) = self._chosen(self._run(crops))
        if kind == "heatmaps":
            places, scores = decoders.from_heatmaps(output, self.size, spec.cells or "centred")
        elif kind == "bins":
            places, scores = decoders.from_bins(output, more[0], self.size)
        elif kind == "candidates":
            places, scores = decoders.from_candidates(output, len(spec.joints), self.size, boxes)
        else:
            places = output[..., :2] / (self.size if spec.coordinates == "pixels" else 1)
            scores = output[..., 2] if output.shape[-1] == 3 else np.ones(output.shape[:2])
        errors = np.where(scores > MIN_CONFIDENCE, SURE_ERROR / scores.clip(MIN_CONFIDENCE, 1), HOPELESS)
        return np.concatenate([places * [width / height, 1], errors[..., None]], -1)

    def _chosen(self, outputs: batches.Nested) -> tuple[str, list[np.ndarray]]:
        """Infers the kind of output from its shapes, and returns the kind and its arrays."""
        spec, count, (width, height) = self._spec, len(self._spec.joints), self.size
        try:
            leaves = batches.leaves(outputs if spec.output is None else outputs[spec.output])
        except (KeyError, IndexError, TypeError):
            raise ConfigError(f"{KEY}.output: the model has no output {spec.output!r}.") from None
        arrays = [each for each in leaves if isinstance(each, np.ndarray)]
        by_joint = [each for each in arrays if each.shape[1:2] == (count,)]
        for each in by_joint:
            if each.ndim == 4 or each.shape[2:] in ((2,), (3,)):
                return "heatmaps" if each.ndim == 4 else "keypoints", [each]
        if len(bins := [each for each in by_joint if each.ndim == 3]) == 2:
            for across, down in (bins, bins[::-1]):
                if across.shape[2] * height == down.shape[2] * width:
                    return "bins", [across, down]
        for each in arrays:
            if each.ndim == 3 and (each.shape[1] == 5 + 3 * count or each.shape[2] == 6 + 3 * count):
                return "candidates", [each]
        raise ConfigError(
            f"{KEY}.joints names {count} joints, so the model must give heatmaps [B, {count}, h, w], "
            f"keypoints [B, {count}, 2 or 3], two sets of bins [B, {count}, n] in the ratio of `input_size`, "
            f"or YOLO's [B, {5 + 3 * count}, anchors]. It gave {[list(each.shape) for each in arrays]}."
        )
