"""The image formats of UnrealCV replies."""

import io
import struct

import numpy as np

from marl.errors import UnrealCVError

BMP_HEADER = struct.Struct("<2sI4xIIiiHHII16x")  # 54 bytes
BYTE_COUNT = struct.Struct("<I")


def plugin_bmp_header(width: int, height: int) -> bytes:
    """The 58 bytes before the pixels in UnrealCV's BMP: an ordinary header, then a nonstandard byte count."""
    size, start = 4 * width * height, BMP_HEADER.size
    header = BMP_HEADER.pack(b"BM", start + size, start, 40, width, -height, 1, 32, 0, size)  # top row first
    return header + BYTE_COUNT.pack(size)


def decode_image(reply: bytes) -> np.ndarray:
    """Decodes an UnrealCV image reply.

    Args:
        reply: The reply to a command that ends in `bmp`, `png` or `npy`.

    Returns:
        For `bmp` and `png`, uint8 `[height, width, 4]` in BGRA order. UnrealCV's BMP is not copied, so that
            array is read-only. For `npy`, the stored array.

    Raises:
        UnrealCVError: The reply is truncated, or is not an image.
    """
    if reply.startswith(b"\x93NUMPY"):
        try:
            return np.load(io.BytesIO(reply), allow_pickle=False)
        except Exception as error:  # NumPy's parser raises many kinds
            raise UnrealCVError(f"A reply of {len(reply)} bytes is not a whole array: {error}.") from None
    if reply.startswith(b"BM") and len(reply) >= BMP_HEADER.size:
        _, _, start, _, width, height, _, bits, _, _ = BMP_HEADER.unpack_from(reply)
        if bits == 32 and width > 0 > height:
            size = -4 * width * height
            counted = int.from_bytes(reply[start : start + BYTE_COUNT.size], "little") == size
            if len(reply) == start + size or (counted and len(reply) == start + BYTE_COUNT.size + size):
                return np.frombuffer(reply, np.uint8, offset=len(reply) - size).reshape(-height, width, 4)
            if counted:  # OpenCV would take the count for the first pixel
                raise _not_whole(reply)

    import cv2  # slow to load, and not needed on the fast path

    try:
        image = cv2.imdecode(np.frombuffer(reply, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        image = None
    if image is None:
        raise _not_whole(reply)
    return cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)


def _not_whole(reply: bytes) -> UnrealCVError:
    return UnrealCVError(f"A reply of {len(reply)} bytes is not a whole image; it starts {reply[:16]!r}.")
