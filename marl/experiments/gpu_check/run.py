"""Running every check, and writing the result."""

import logging
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import torch

from marl.devices.assignment import visible_at_launch
from marl.devices.cuda import prepare_determinism, use_pci_order
from marl.devices.inventory import take_stock
from marl.errors import ConfigError, PlacementError
from marl.experiments.gpu_check import models, training
from marl.experiments.gpu_check.findings import Failed, Machine, Skipped
from marl.files import local_path
from marl.version import __version__

CHECKS: dict[str, Callable[[Machine], Iterator[str]]] = {
    "Grouped QMIX under Tune, 2 runners at half a GPU, torch.load in the env": training.grouped_qmix,
    "Memory cap": models.memory_cap,
    "Perception's precision and speed": models.precision_and_speed,
    "torch's model formats": models.torch_formats,
    "ONNX": models.onnx_format,
    "Hugging Face": models.hub_format,
    "Every algorithm": training.algorithms,
    "The learner's speed": training.learner_speed,
    "Compiled updates": training.compiled_updates,
}


def check_machine(out: Path, rehearse: bool) -> bool:
    """Runs every check, prints its findings and writes them to `out`. Returns whether none failed."""
    start, verdicts, heading = time.monotonic(), Counter[str](), _heading(rehearse)
    try:
        file = local_path(out).open("w", buffering=1)
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}.") from None

    def say(text: str) -> None:
        print(text, flush=True)
        print(text, file=file)

    logging.getLogger("marl").addFilter(lambda record: "has no state()" not in record.getMessage())
    with file, tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("once", ".*deterministic")
        say(f"{heading}; marl {__version__}, torch {torch.__version__}, Ray {version('ray')}")
        for name, check in CHECKS.items():
            verdict, lines = _outcome(check(Machine("cpu" if rehearse else "cuda:0", Path(folder))))
            verdicts[verdict] += 1
            say("\n    ".join([f"{verdict}: {name}", *lines]))
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        say(f"{counts}, in {time.monotonic() - start:.0f} s.")
    return not verdicts["FAILED"]


def _heading(rehearse: bool) -> str:
    if rehearse:
        return "A REHEARSAL on the CPU, which shows nothing about a GPU"
    use_pci_order()
    prepare_determinism()
    if not (stock := take_stock(visible_at_launch())).gpus:
        raise PlacementError(f"There is no GPU to check ({stock.source}). --rehearse goes on without one.")
    if not torch.cuda.is_available():
        raise PlacementError(f"torch {torch.__version__} cannot use the GPU. Install a CUDA build of it.")
    return ", ".join(gpu.name for gpu in stock.gpus)


def _outcome(findings: Iterator[str]) -> tuple[str, list[str]]:
    lines: list[str] = []
    try:
        lines.extend(findings)
    except Skipped as reason:
        return "skipped", [*lines, str(reason)]
    except Exception as error:
        return "FAILED", [*lines, str(error) if isinstance(error, Failed) else traceback.format_exc()]
    return "passed", lines
