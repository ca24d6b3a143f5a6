"""Compresses an env's rendered frames, to send them from its runner to the trainer."""

import io

import numpy as np
from PIL import Image

from marl.envs.specs.spaces import plain_array
from marl.errors import ConfigError

LONGEST = 1000  # steps


def packed(picture: object) -> bytes:
    """What an env's `render` returned, as a PNG file."""
    if picture is None:
        raise ConfigError(
            "The env draws nothing. Its render() must return an RGB array; many envs do with "
            "env_config.render_mode=rgb_array."
        )
    array = plain_array(picture)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise ConfigError(f"render() gave {array.dtype} {array.shape}; it must be uint8 [height, width, 3].")
    Image.fromarray(array).convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
