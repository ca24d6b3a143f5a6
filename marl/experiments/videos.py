"""Writing an episode's frames as an MP4 or a GIF, and filming a run as it trains."""

import io
import logging
import math
from collections.abc import Iterator, Sequence
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from marl import activity
from marl.errors import ConfigError, MarlError
from marl.files import local_path, replacing
from marl.processes.events import cause_of
from marl.runs.folder import RunFolder

if TYPE_CHECKING:
    from marl.training.trainer import Trainer

logger = logging.getLogger("marl")
FRAMES_PER_S = 10
GIF_BYTES, BOARD_BYTES, GIF_TRIAL_FRAMES = 8_000_000, 2_000_000, 30
Size = tuple[int, int]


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
    activity.begin(f"Writing {len(frames):,} frames to {path.name}")
    size = written = _size_of(frames)
    try:
        with replacing(path) as partial:
            if path.suffix.lower() == ".gif":
                content, written = _small_gif(frames, GIF_BYTES)
                partial.write_bytes(content)
            else:
                _mp4(partial, _images(frames, size))
    except OSError as error:
        raise MarlError(f"Cannot write {path}: {error}") from error
    if written != size:
        logger.warning(
            f"The GIF is shrunk to {written[0]} x {written[1]}, to stay under {GIF_BYTES / 1e6:g} MB. An "
            ".mp4 keeps the full size."
        )


class Camera:
    """Films a policy as training begins and ends, and every `interval` env steps, unless that is None."""

    def __init__(self, trainer: "Trainer", folder: RunFolder, interval: int | None) -> None:
        self._trainer, self._folder, self._interval = trainer, folder, interval
        self._filmed_at = trainer.env_steps
        for file in folder.path.glob(f"videos/step_{'[0-9]' * 12}.mp4"):
            if int(file.stem.removeprefix("step_")) > trainer.env_steps:  # of training that a resume has lost
                file.replace(folder.path / f"logs/abandoned-{file.name}")
        if interval:
            try:
                self._film()  # now, so that an env that cannot draw is refused before any training
            except ConfigError as error:
                error.add_note("Or remove video_every_env_steps.")
                raise

    def film_if_due(self, is_last: bool = False) -> None:
        """Films if an interval has ended since the last film. A failure is logged, and training goes on."""
        interval, steps = self._interval and (1 if is_last else self._interval), self._trainer.env_steps
        if interval and steps // interval > self._filmed_at // interval:
            self._filmed_at = steps
            try:
                self._film()
            except Exception as error:
                message = f"No video could be made at {steps:,} env steps. {cause_of(error)}"
                self._trainer.event_log.note("video_failed", message)

    def _film(self) -> None:
        from marl.sampling.evaluation import SELECTION, unseen_seeds  # loads torch

        activity.begin("Filming an episode")
        runners, steps = self._trainer.evaluator.runners, self._trainer.env_steps
        (seed,) = unseen_seeds(self._trainer.settings.seed or 0, 1, SELECTION)
        (frames,) = runners.each(methodcaller("record_video", seed, in_training=True), runners.ready()[:1])
        (self._folder.path / "videos").mkdir(exist_ok=True)
        write(self._folder.path / f"videos/step_{steps:012d}.mp4", frames)
        self._folder.metrics.add_film(*_small_gif(frames, BOARD_BYTES), steps)


def _images(frames: Sequence[bytes], size: Size) -> Iterator[Image.Image]:
    for frame in frames:
        yield Image.open(io.BytesIO(frame)).resize(size, Image.Resampling.BOX)


def _small_gif(frames: Sequence[bytes], most_bytes: int) -> tuple[bytes, Size]:
    """A GIF whose pictures are shrunk until it has at most `most_bytes`, and their size."""
    size, first = _size_of(frames), frames[:GIF_TRIAL_FRAMES]
    expected = len(_gif(first, size)) * len(frames) / len(first)  # at a fraction of the whole one's cost
    while True:
        if expected > most_bytes:
            scale = 0.9 * math.sqrt(most_bytes / expected)
            size = max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)
        if (expected := len(content := _gif(frames, size))) <= most_bytes or size == (1, 1):
            return content, size


def _size_of(frames: Sequence[bytes]) -> Size:
    return Image.open(io.BytesIO(frames[0])).size


def _gif(frames: Sequence[bytes], size: Size) -> bytes:
    small, file = (
        (each.quantize(128, Image.Quantize.FASTOCTREE) for each in _images(frames, size)),
        io.BytesIO(),
    )
    next(small).save(file, "GIF", save_all=True, append_images=small, duration=1000 // FRAMES_PER_S, loop=0)
    return file.getvalue()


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
