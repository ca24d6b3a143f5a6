"""The CPUs and GPUs of this machine, found without starting CUDA."""

import functools
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pynvml

from marl.devices.cgroups import cpu_quotas
from marl.errors import PlacementError

logger = logging.getLogger("marl")
VISIBLE = "CUDA_VISIBLE_DEVICES"
NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class GPU:
    """One GPU."""

    id: str  # what CUDA_VISIBLE_DEVICES calls it
    index: int  # in PCI order, as nvidia-smi shows it
    uuid: str = ""
    name: str = ""
    exclusive: bool = False  # only one process at a time can compute on it


@dataclass(frozen=True)
class Node:
    """One machine."""

    cpus: float
    gpus: tuple[GPU, ...] = ()
    id: str = field(default="", compare=False)  # Ray's node id


@dataclass(frozen=True)
class Inventory:
    """The machines that a run may use."""

    nodes: tuple[Node, ...]
    source: str  # where the GPU count came from, for messages

    @property
    def cpus(self) -> float:
        """The cores of all nodes."""
        return sum(node.cpus for node in self.nodes)

    @property
    def gpus(self) -> list[GPU]:
        """The GPUs of all nodes."""
        return [gpu for node in self.nodes for gpu in node.gpus]


def take_stock(visible: str | None, simulated_gpus: int = 0) -> Inventory:
    """The inventory of this machine, as seen by a process whose CUDA_VISIBLE_DEVICES is `visible`."""
    source = quote_visible(visible)
    if simulated_gpus:
        gpus = _simulated_gpus(visible, simulated_gpus)
        source = f"simulated_gpus={simulated_gpus}; {source}"
    else:
        gpus = [] if visible == "" else select_gpus(visible, installed_gpus())
    return Inventory((Node(usable_cpus(), tuple(gpus)),), source)


def quote_visible(visible: str | None) -> str:
    """CUDA_VISIBLE_DEVICES and its value, for a message."""
    return f"{VISIBLE} is unset" if visible is None else f"{VISIBLE}={visible!r}"


def visible_entries(visible: str) -> list[str]:
    """Parses CUDA_VISIBLE_DEVICES as CUDA does: an invalid entry ends the list; a duplicate empties it."""
    entries: list[str] = []
    for entry in map(str.strip, visible.split(",")):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-\S+", entry):
            break
        if entry in entries:
            return []
        entries.append(entry)
    return entries


def select_gpus(visible: str | None, installed: list[GPU]) -> list[GPU]:
    """The installed GPUs that this value of CUDA_VISIBLE_DEVICES selects, in its order."""
    if visible is None:
        return installed
    gpus = []
    for entry in visible_entries(visible):
        if entry.startswith("MIG-"):
            matches = [GPU(entry, 0, name="MIG slice")] if installed else []
        elif entry.startswith("GPU-"):
            matches = [gpu for gpu in installed if gpu.uuid.startswith(entry)]
        else:
            matches = installed[int(entry) :][:1]  # CUDA numbers only the GPUs that it can open
        if len(matches) != 1:
            break
        gpus.append(replace(matches[0], id=entry))
    return gpus


def named_gpus(ids: list[str]) -> list[GPU]:
    """GPU records made from ids alone, for GPUs that the local driver cannot describe."""
    return [GPU(id, int(id) if id.isdigit() else position) for position, id in enumerate(ids)]


def usable_cpus() -> int:
    """The cores that this process may use, within a container's quota."""
    return max(1, int(min([len(os.sched_getaffinity(0)), *cpu_quotas()])))


def installed_gpus() -> list[GPU]:
    """The GPUs that the NVIDIA driver can open. It warns of any other, and of a driver that fails."""
    gpus: list[GPU] = []
    problems: list[str] = []
    try:
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                try:
                    gpus.append(_described(index))
                except pynvml.NVMLError as error:
                    problems.append(
                        f"GPU {index} is left out, since its driver says: {error}. See nvidia-smi."
                    )
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value not in NO_DRIVER:
            problems.append(f"No GPU can be used, since the NVIDIA driver says: {error}. See nvidia-smi.")
    for problem in problems:
        warn_once(problem)
    # With one left out, only a UUID is sure to mean the same GPU to CUDA.
    return [replace(gpu, id=gpu.uuid) for gpu in gpus] if problems else gpus


def _described(index: int) -> GPU:
    handle, exclusive = pynvml.nvmlDeviceGetHandleByIndex(index), False
    # An MPS server is the one process of an exclusive GPU, and lets its clients share it.
    if not Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists():
        with suppress(pynvml.NVMLError):  # not every GPU has modes
            exclusive = pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return GPU(
        str(index), index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), exclusive
    )


@functools.cache
def warn_once(problem: str) -> None:
    """Logs a warning about the hardware the first time, since a launch makes its plan more than once."""
    logger.warning(problem)


def _simulated_gpus(visible: str | None, count: int) -> list[GPU]:
    ids = visible_entries(visible or "") or [str(index) for index in range(count)]
    if len(ids) < count:
        raise PlacementError(
            f"simulated_gpus={count}, but {quote_visible(visible)} names only {len(ids)}. "
            f"Unset it, or set simulated_gpus={len(ids)}."
        )
    return [replace(gpu, name="simulated") for gpu in named_gpus(ids[:count])]
