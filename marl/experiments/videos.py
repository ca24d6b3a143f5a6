"""Writing an episode's frames as an MP4 or a GIF."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from marl.errors import ConfigError, MarlError
from marl.files import local_path, replacing

FRAMES_PER_S = 10


def check_path(path: Path) -> Path:
    """The video's absolute path. Refuses a bad one before anything is played."""
    path = local_path(path).absolute()
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise ConfigError(f"--video {path.name} must end in .mp4 or .gif.")
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"--video {path} must be a file in a folder that exists.")
    return path


def write(path: Path, frames: Sequence[bytes]) -> None:
    """Writes PNG `frames` as a video. An existing file is replaced only once the new one is complete."""
    try:
        with replacing(path) as partial:
            encode = _gif if path.suffix.lower() == ".gif" else _mp4
            encode(partial, _images(frames))
    except OSError as error:
        raise MarlError(f"Cannot write {path}: {error}") from error


def _images(frames: Sequence[bytes]) -> Iterator[Image.Image]:
    size = Image.open(io.BytesIO(frames[0])).size
    for frame in frames:
        yield Image.open(io.BytesIO(frame)).resize(size)


def _gif(path: Path, images: Iterator[Image.Image]) -> None:
    small = (image.quantize(128, Image.Quantize.FASTOCTREE) for image in images)
    next(small).save(path, "GIF", save_all=True, append_images=small, duration=1000 // FRAMES_PER_S, loop=0)


def _mp4(path: Path, images: Iterator[Image.Image]) -> None:
    """Encodes H.264, which browsers and slides can play."""
    import av  # slow to load

    with av.open(str(path), "w", "mp4", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("h264", FRAMES_PER_S)
        for number, image in enumerate(images):
            if not number:  # H.264 needs an even width and height
                stream.width, stream.height = (side + side % 2 for side in image.size)
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())
