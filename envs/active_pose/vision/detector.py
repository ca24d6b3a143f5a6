"""Detects people's boxes in frames, with the user's detector or one from the Hugging Face Hub."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from marl.envs.active_pose.model_options import Detector
from marl.envs.active_pose.vision import user_models
from marl.envs.active_pose.vision.decoders import corners_of
from marl.errors import ConfigError, MarlError
from marl.perception import batches
from marl.perception.formats import HUB, hub_origin, hub_processor, open_model
from marl.perception.loading import load_model
from marl.processes.events import cause_of

KEY = "env_config.detector"
MOST_OVERLAP = 0.7  # the IoU threshold of non-maximum suppression


class PersonDetector:
    """Finds the people in frames, without identifying them."""

    def __init__(self, spec: Detector, resolution: tuple[int, int]) -> None:
        self._spec, self._resolution = spec, resolution
        self._is_repo = not user_models.is_factory(spec) and (
            spec.model.startswith(HUB) or Path(spec.model).expanduser().is_dir()
        )
        if not self._is_repo:
            self._model = user_models.load(spec, KEY)
        elif unused := spec.model_fields_set & {"arguments", "weights", "channels", "mean", "std"}:
            raise ConfigError(
                f"{KEY}.{min(unused)} cannot be set: a repo brings its own weights and processor."
            )
        else:
            factory = partial(HubDetector, spec.model, spec.label, spec.input_size)
            self._model = load_model(factory, join_calls=spec.join_calls)
        try:
            self([np.zeros((*resolution[::-1], 4), np.uint8)] * 2)
        except MarlError:
            raise
        except Exception as error:
            shape = [2, 3, *(spec.input_size or resolution)[::-1]]
            raise ConfigError(
                f"The detector does not take a float32 batch of shape {shape}. Check that {KEY}.input_size "
                f"is its width and height. {cause_of(error)}"
            ) from error

    def __call__(self, frames: list[np.ndarray]) -> list[np.ndarray]:
        """For each BGRA frame, `[people, 5]`: left, top, right and bottom in its pixels, and a score."""
        spec, size = self._spec, self._resolution
        if self._is_repo:
            found = list(self._model(np.array(frames)[..., 2::-1]))
        else:
            size = spec.input_size or size
            images = np.array([cv2.resize(frame, size) for frame in frames])
            outputs = self._model(user_models.prepared(images, spec.channels, spec.mean, spec.std))
            found = _candidates(outputs, len(frames), spec.label or 0)
        scale, limits = np.tile(np.divide(self._resolution, size), 2), np.tile(self._resolution, 2)
        kept = [_distinct(boxes, spec.threshold) for boxes in found]
        return [np.column_stack([(each[:, :4] * scale).clip(0, limits), each[:, 4]]) for each in kept]


class HubDetector(nn.Module):
    """A Hub model with its image processor: RGB frames `[B, H, W, 3]` to boxes and scores `[B, N, 5]`."""

    def __init__(self, source: str, label: int | None, size: tuple[int, int] | None) -> None:
        super().__init__()
        source = source if source.startswith(HUB) else str(Path(source).expanduser())
        self.model, self._processor = open_model(source, "cpu"), hub_processor(source)
        hub_origin(source, "preprocessor_config.json", "processor_config.json").mark(self)
        if not hasattr(self._processor, "post_process_object_detection"):
            raise ConfigError(
                f"{KEY}.model: {source} is a {type(self.model).__name__}, which gives no boxes."
            )
        names: dict[int, str] = self.model.config.id2label  # type: ignore[assignment, union-attr]
        people = [
            id for id, name in names.items() if (id == label if label is not None else name == "person")
        ]
        if not people:
            raise ConfigError(f"Set {KEY}.label to the class of people among those of {source}: {names}.")
        self._label = people[0]
        self._size = {"size": {"width": size[0], "height": size[1]}} if size else {}

    def forward(self, frames: Tensor) -> Tensor:
        inputs = self._processor(images=list(frames.cpu().numpy()), return_tensors="pt", **self._size)
        outputs = self.model(**inputs.to(frames.device))
        wanted = SimpleNamespace(logits=outputs.logits.float(), pred_boxes=outputs.pred_boxes.float())
        sizes = [tuple(frames.shape[1:3])] * len(frames)
        found = self._processor.post_process_object_detection(wanted, threshold=-1, target_sizes=sizes)
        scores = torch.stack([each["scores"] * (each["labels"] == self._label) for each in found])
        return torch.cat([torch.stack([each["boxes"] for each in found]), scores[..., None]], -1)


def _candidates(outputs: batches.Nested, count: int, label: int) -> list[np.ndarray]:
    """Each image's boxes and scores `[N, 5]`, from any of the forms that docs/active-pose-own.md lists."""
    if isinstance(outputs, list) and all(isinstance(each, dict) and "boxes" in each for each in outputs):
        return [np.column_stack([o["boxes"], o["scores"] * (o["labels"] == label)]) for o in outputs]
    arrays = [each for each in batches.leaves(outputs) if isinstance(each, np.ndarray)]
    for each in (each for each in arrays if each.ndim == 3 and len(each) == count):
        if each.shape[2] in (5, 6):
            is_person = each[..., 5:] == label if each.shape[2] == 6 else True
            return list(np.concatenate([each[..., :4], each[..., 4:5] * is_person], -1))
        if 4 + label < each.shape[1] < each.shape[2]:
            anchors = each.swapaxes(1, 2)
            return list(np.concatenate([corners_of(anchors), anchors[..., 4 + label, None]], -1))
    raise ConfigError(
        "The detector must give boxes [B, N, 5 or 6], YOLO's [B, 4 + classes, anchors], or torchvision's "
        f"list of dicts. It gave {[list(each.shape) for each in arrays]}."
    )


def _distinct(boxes: np.ndarray, threshold: float) -> np.ndarray:
    """The boxes above the threshold, after non-maximum suppression."""
    boxes = boxes[boxes[:, 4] > threshold]
    sized = np.column_stack([boxes[:, :2], boxes[:, 2:4] - boxes[:, :2]])
    return boxes[list(cv2.dnn.NMSBoxes(sized.tolist(), boxes[:, 4].tolist(), 0, MOST_OVERLAP))]
