"""The GPUs assigned to one process, and the torch devices that they map to."""

import logging
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from marl.devices.cuda import use_pci_order
from marl.devices.inventory import VISIBLE, installed_gpus, named_gpus, quote_visible, select_gpus
from marl.devices.report import ProcessReport
from marl.errors import PlacementError

logger = logging.getLogger("marl")
NO_CUDA = re.compile(
    r"deserialize object on (a )?CUDA|not compiled with CUDA|No CUDA GPUs|no NVIDIA driver"
    r"|invalid device ordinal|CUDA is not available|no CUDA-capable device",
    re.IGNORECASE,
)
BUSY = "busy or unavailable"
_open: list["DeviceAssignment"] = []
_at_launch: str | None = None


class DeviceAssignment:
    """Restricts this process and its children to the GPUs `ids`, until `release` is called."""

    def __init__(
        self,
        role: str,
        index: int,
        share: float,
        ids: Sequence[object],
        simulated: bool,
        capped: bool = False,
    ) -> None:
        """With `capped`, torch's allocator may use only `share` of the GPU's memory."""
        global _at_launch
        self._capped = capped
        self.role, self.index, self.share, self.simulated = role, index, share, simulated
        self.visible = ",".join(map(str, ids))
        self.gpus = [] if simulated or not ids else select_gpus(self.visible, installed_gpus())
        self.gpus = self.gpus or named_gpus(list(map(str, ids)))
        self.devices: dict[str, str] = {}
        self.notes: list[str] = []
        self._positions: dict[str, int] = {}  # torch device name -> index in `gpus`
        _at_launch = visible_at_launch()
        _open.append(self)
        _set_visible(self.visible)
        if ids:
            use_pci_order()

    def release(self) -> None:
        """Removes the memory cap, and restores the previous CUDA_VISIBLE_DEVICES."""
        if self in _open:
            _open.remove(self)
            for device in self.devices.values():
                self._cap(device, 1)
            _set_visible(_open[-1].visible if _open else _at_launch)

    def assign(self, use: str, wanted: str) -> str:
        """Resolves `auto`, `cpu` or `cuda:N` to a torch device, and records it under `use` for the report."""
        if use not in self.devices:
            on_cpu = wanted == "cpu" or self.simulated or not self.gpus
            self.devices[use] = "cpu" if on_cpu else self._cuda_device(use, wanted)
            self._cap(self.devices[use], self.share)
        return self.devices[use]

    def name_in_children(self, device: str) -> str:
        """The name of `device` in a child process, which sees only the assigned GPUs."""
        return f"cuda:{self._positions[device]}" if device in self._positions else device

    def render_gpu(self, override: Mapping[int, int] | None) -> int | None:
        """The renderer's index for the first assigned GPU. `override` is the `devices.render` setting."""
        if not self.gpus:
            return None
        index = self.gpus[0].index
        if override and index not in override:
            raise PlacementError(f"devices.render has no entry for GPU {index}, which {self} holds.")
        return override[index] if override else index

    def report(self) -> ProcessReport:
        """This process's entry in `placement.json`."""
        return {
            "role": self.role,
            "index": self.index,
            "node": socket.gethostname(),
            "pid": os.getpid(),
            "gpu_share": self.share,
            "cuda_visible_devices": os.environ.get(VISIBLE),
            "gpus": [{"name": "simulated" if self.simulated else c.name, "uuid": c.uuid} for c in self.gpus],
            "devices": dict(self.devices),
            "notes": list(self.notes),
        }

    def explain(self, error: BaseException) -> None:
        """If `error` came from using an unavailable CUDA device, adds a note with the cause and the fix."""
        if BUSY in str(error):
            error.add_note(
                f"The GPU of {self} ({quote_visible(self.visible)}) may be in exclusive-process mode, with "
                "another process on it. See nvidia-smi, and choose a free GPU with CUDA_VISIBLE_DEVICES."
            )
        if not NO_CUDA.search(str(error)):
            return
        if self.simulated and self.gpus:
            reason = "its GPU is simulated (simulated_gpus), so tensors must stay on the CPU"
        elif self.gpus:
            reason = f"it has a GPU share of {self.share:g}, and its own GPUs are numbered from cuda:0"
        else:
            reason = "it holds no GPU share, so it sees no GPU; num_gpus_per_env_runner gives it one"
        error.add_note(
            f"This env asked for a CUDA device that {self} does not have: {reason} "
            f"({quote_visible(os.environ.get(VISIBLE))}). Load the model with "
            "marl.load_model(Net, weights=path), "
            "or call torch.load(path, map_location=marl.context().device) and move the model to that device."
        )

    def __str__(self) -> str:
        return "the trainer" if self.role == "trainer" else f"{self.role} {self.index}"

    def _cap(self, device: str, share: float) -> None:
        if self._capped and device.startswith("cuda"):
            import torch

            torch.cuda.set_per_process_memory_fraction(float(min(share, 1)), device)

    def _start_cuda(self) -> list[str]:
        """Starts CUDA, and returns the UUID of each device that it has counted."""
        import torch

        torch.cuda.init()
        # Before 2.12, torch goes by the variable's value at its next count, and not by what CUDA has counted.
        sees_others = torch._C._cuda_getDeviceCount() > len(self.gpus)
        with showing(visible_at_launch() if sees_others else self.visible):
            count = torch.cuda.device_count()
        return [str(torch.cuda.get_device_properties(ordinal).uuid) for ordinal in range(count)]

    def _cuda_device(self, use: str, wanted: str) -> str:
        import torch

        position = 0 if wanted == "auto" else int(wanted.removeprefix("cuda:"))
        if torch.cuda.is_available():
            gpu, uuids = self.gpus[position], self._start_cuda()
            # If CUDA started before the other GPUs were hidden, it still counts them: match by UUID.
            for ordinal, uuid in enumerate(uuids):
                if gpu.uuid.endswith(uuid):
                    self._positions[f"cuda:{ordinal}"] = position
                    return f"cuda:{ordinal}"
            # A MIG slice has a UUID of its own, and the driver lists only the GPU that it is part of.
            is_slice = len(uuids) == len(self.gpus) == 1 and not any(
                each.uuid.endswith(uuids[0]) for each in installed_gpus()
            )
            if is_slice or not gpu.uuid:
                return f"cuda:{position}"
        problem = (
            f"{self} holds a GPU ({quote_visible(self.visible)}) that torch {torch.__version__} cannot use: "
            "torch is a CPU build, the driver is incompatible, or CUDA started earlier in this process"
        )
        if wanted != "auto":
            raise PlacementError(f"devices.{use} is {wanted}, but {problem}.")
        self.notes.append(f"The {use} device is the CPU, since {problem}.")
        logger.warning(self.notes[-1])
        return "cpu"


def current_assignment() -> DeviceAssignment | None:
    """The latest assignment of this process that has not been released."""
    return _open[-1] if _open else None


def visible_at_launch() -> str | None:
    """CUDA_VISIBLE_DEVICES as it was before any assignment changed it."""
    return _at_launch if _open else os.environ.get(VISIBLE)


@contextmanager
def showing(visible: str | None) -> Iterator[None]:
    """Sets CUDA_VISIBLE_DEVICES for a block."""
    before = os.environ.get(VISIBLE)
    _set_visible(visible)
    try:
        yield
    finally:
        _set_visible(before)


def _set_visible(visible: str | None) -> None:
    if visible is None:
        os.environ.pop(VISIBLE, None)
    else:
        os.environ[VISIBLE] = visible
