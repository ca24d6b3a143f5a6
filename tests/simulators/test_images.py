import struct

import cv2
import numpy as np
import pytest

from marl.errors import UnrealCVError
from marl.simulators import decode_image


def header(width, height):
    """Field by field as the plugin writes it: the file's size leaves out the count, and the image's is 0."""
    file = struct.pack("<2sIHHI", b"BM", 54 + 4 * width * height, 0, 0, 54)
    return file + struct.pack("<IiiHHIIiiII", 40, width, -height, 1, 32, 0, 0, 1024, 1024, 0, 0)


def from_the_plugin(pixels):
    return header(*pixels.shape[1::-1]) + struct.pack("<i", pixels.size) + pixels.tobytes()


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 4), np.uint8)


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (320, 240)])
def test_the_plugins_bmp_and_ordinary_ones_give_the_same_pixels(size):
    pixels = noise(*size)
    for reply in (from_the_plugin(pixels), header(*size) + pixels.tobytes()):
        image = decode_image(reply)
        assert np.array_equal(image, pixels) and np.shares_memory(image, np.frombuffer(reply, np.uint8))
    bottom_up = [cv2.imencode(".bmp", each)[1].tobytes() for each in (pixels, pixels[..., :3])]
    for reply in (*bottom_up, header(*size) + pixels.tobytes() + bytes(4)):
        assert np.array_equal(decode_image(reply)[..., :3], pixels[..., :3])


def test_an_ordinary_bmp_may_start_with_a_pixel_that_looks_like_the_count():
    pixels = noise(5, 3)
    pixels[0, 0] = pixels.size, 0, 0, 0
    assert np.array_equal(decode_image(header(5, 3) + pixels.tobytes()), pixels)


@pytest.mark.parametrize("missing", [1, 3, 8])
def test_a_cut_reply_of_the_plugin_is_an_error_and_not_a_shifted_image(missing):
    with pytest.raises(UnrealCVError, match="not a whole image"):
        decode_image(from_the_plugin(noise(5, 3))[:-missing])
