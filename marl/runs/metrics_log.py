"""A run's metrics: `metrics.jsonl`, and the same numbers for TensorBoard."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from marl.files import LineFile, replace_file
from marl.runs.results import MetricsRow


class MetricsLog:
    """The writer of a run's metrics."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / "metrics.jsonl"
        self._lines = LineFile(self._file)
        self._board: Any = None
        self._first_step = 0

    def append(self, row: MetricsRow) -> None:
        """Logs one iteration."""
        self._lines.append(to_json(row))
        self._to_board(row["env_steps"], [{"tag": key, "simple_value": value} for key, value in numbers(row)])

    def add_film(self, gif: bytes, size: tuple[int, int], env_steps: int) -> None:
        """Shows a GIF among TensorBoard's images, which is the only way in which it plays a video."""
        image = {"width": size[0], "height": size[1], "colorspace": 3, "encoded_image_string": gif}
        self._to_board(env_steps, [{"tag": "video", "image": image}])

    def rewind(self, env_steps: int, input_updates: float = math.inf) -> None:
        """Moves the lines past either count to `logs/`, since they describe training that is lost."""
        kept, lost = list[str](), list[str]()
        for line in self._file.read_text("utf-8", "replace").splitlines() if self._file.exists() else []:
            try:
                row = json.loads(line)
                is_kept = row["env_steps"] <= env_steps and row.get("input_updates", 0) <= input_updates
                (kept if is_kept else lost).append(line)
            except (ValueError, KeyError, TypeError):  # torn by the crash
                lost.append(line)
        abandoned = LineFile(self._folder / "logs/abandoned-metrics.jsonl")
        for line in lost:
            abandoned.append(line)
        replace_file(self._file, "".join(f"{line}\n" for line in kept))
        self._first_step = env_steps + 1

    def close(self) -> None:
        """Closes TensorBoard's file. A later `append` opens another."""
        board, self._board = self._board, None
        if board is not None:
            with suppress(OSError):
                board.close()

    def _to_board(self, env_steps: int, values: list[dict[str, object]]) -> None:
        # Slow to load. Its SummaryWriter has a thread, whose death on a full disk would block the run.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        now = time.time()
        with suppress(OSError):
            if self._board is None:
                self._board = EventsWriter(str(self._folder / "events"))
                start = SessionLog(status=SessionLog.START)  # hides what an earlier launch logged past here
                self._board.write_event(Event(wall_time=now, step=self._first_step, session_log=start))
            self._board.write_event(Event(wall_time=now, step=env_steps, summary={"value": values}))
            self._board.flush()


def to_json(document: object, indent: int | None = None) -> str:
    """Strict JSON: a NaN becomes null."""

    def strict(value: object) -> object:
        if isinstance(value, Mapping):
            return {str(key): strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(strict, value))
        if hasattr(value, "tolist"):
            return strict(value.tolist())
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(document), indent=indent, default=repr)


def numbers(row: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    """A row's finite numbers, under keys such as `metrics/mpjpe_mm`."""
    for key, value in row.items():
        if isinstance(value, Mapping):
            yield from numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield f"{prefix}{key}", value
        elif getattr(value, "shape", None) == () and hasattr(value, "item"):  # NumPy's or torch's
            yield from numbers({key: value.item()}, prefix)
