"""Process-wide CUDA state: GPU numbering, the current device and determinism.

torch is imported inside functions, because simulators and the command line must not load it.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from unittest import mock

from marl.devices.inventory import VISIBLE


def gpu_order() -> dict[str, str]:
    """CUDA_DEVICE_ORDER, as a dict: the user's value if set, or else PCI order, which nvidia-smi uses."""
    return {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}


def use_pci_order() -> None:
    """Makes CUDA number GPUs in PCI order as NVML does, not fastest first, unless the user set an order."""
    os.environ.update(gpu_order())


def prepare_determinism() -> None:
    """Sets the variable that makes cuBLAS deterministic. Call it before cuBLAS is first used."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextmanager
def counted_first(hidden: bool) -> Iterator[None]:
    """Makes torch enumerate the visible GPUs now, before any are hidden. It does so only once per process.

    With `hidden`, `torch.cuda.is_available()` is False inside the block while CUDA_VISIBLE_DEVICES is empty.
    """
    import torch

    use_pci_order()
    (is_available := torch.cuda.is_available)()

    def unless_hidden() -> bool:
        return os.environ.get(VISIBLE) != "" and is_available()

    with mock.patch.object(torch.cuda, "is_available", unless_hidden) if hidden else nullcontext():
        yield


def as_current(device: str) -> AbstractContextManager[object]:
    """Makes this thread's bare `.cuda()` and `"cuda"` mean `device`, for a block."""
    if device == "cuda:0" or not device.startswith("cuda:"):
        return nullcontext()
    import torch

    return torch.cuda.device(device)


@contextmanager
def deterministic() -> Iterator[None]:
    """Turns on torch's deterministic algorithms for a block. An op with no deterministic version warns."""
    import torch

    was_on, warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    was_timing, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned)
        torch.backends.cudnn.benchmark = was_timing
