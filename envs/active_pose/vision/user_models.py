"""Loads the user's pose model or detector, and preprocesses its images."""

import inspect
import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from marl.envs.active_pose.model_options import VisionModel
from marl.envs.registry import find_callable
from marl.errors import ConfigError
from marl.perception.formats import HUB
from marl.perception.loading import load_model
from marl.perception.model import Model


def is_factory(spec: VisionModel) -> bool:
    """Whether its `model` is code, and not a file or a repo."""
    return callable(spec.model) or bool(re.fullmatch(rf"(?!{HUB})[\w.]+:[\w.]+", spec.model))


def load(spec: VisionModel, key: str) -> Model:
    """The model that the settings under `key` describe."""
    if not is_factory(spec):
        if spec.arguments:
            raise ConfigError(
                f"{key}.arguments are for a `module:factory`, but {spec.model} is a saved model."
            )
        return load_model(spec.model, spec.weights, join_calls=spec.join_calls)
    factory = find_callable(spec.model, f"{key}.model")
    try:
        inspect.signature(factory).bind(**spec.arguments)
    except TypeError as error:
        raise ConfigError(f"{key}.arguments do not fit {spec.model}: {error}.") from None
    factory = partial(factory, **spec.arguments) if spec.arguments else factory
    return load_model(factory, spec.weights, join_calls=spec.join_calls)


def prepared(images: np.ndarray, channels: str, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    """BGRA images `[B, H, W, 4]` as float32 `[B, 3, H, W]`."""
    pixels = images[..., 2::-1] if channels == "rgb" else images[..., :3]
    level, spread = (255 * np.array(each, np.float32) for each in (mean, std))
    return ((pixels - level) / spread).transpose(0, 3, 1, 2)
