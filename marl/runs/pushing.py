"""`marl push`: a request waits in a running job's folder, and the trainer answers between iterations."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from marl.errors import ConfigError, MarlError, WeightsError
from marl.files import replace_file
from marl.runs.folder import is_running, read_marker


def request_push(run: Path, weights: Path, model: str | None, keep_replay: bool = False) -> str:
    """Has a running job take the weights, and returns the name of the model that took them."""
    read_marker(run)
    if not weights.is_file():
        raise ConfigError(f"There is no weights file at {weights}.")
    if not is_running(run):
        raise ConfigError(f"{run} is not running. Start it with `marl resume`, then push.")
    if (run / "pretrain").is_dir() and not (run / "metrics.jsonl").stat().st_size:
        raise ConfigError(f"{run} is not past its first stage. Wait, or push to {run / 'pretrain'}.")
    request = run / f"push-{time.time_ns()}.request"
    answer = request.with_suffix(".answer")
    try:
        wanted = {"weights": str(weights.absolute()), "model": model, "keep_replay": keep_replay}
        replace_file(request, json.dumps(wanted))
        while is_running(run) and not answer.exists():
            time.sleep(0.1)
        if not answer.exists():
            raise MarlError(f"{run} ended before it took the weights.")
        reply = json.loads(answer.read_text())
    finally:
        request.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
    if "error" in reply:
        raise ConfigError(f"The run keeps its weights, and refuses {weights}. {reply['error']}")
    return reply["model"]


def serve_pushes(run: Path, push: Callable[[str, str | None, bool], str]) -> None:
    """Answers the requests that wait in the run folder, by `push(weights, model, keep_replay)`."""
    for request in sorted(run.glob("push-*.request")):
        with suppress(OSError):  # it was withdrawn
            wanted = json.loads(request.read_text())
            request.unlink()
            try:
                options = wanted["model"], wanted.get("keep_replay", False)
                reply = {"model": push(wanted["weights"], *options)}
            except WeightsError as error:
                reply = {"error": str(error)}
            replace_file(request.with_suffix(".answer"), json.dumps(reply))
