"""CUDA's state in a process: which cards it has counted, which is current, and whether it repeats itself.

torch is imported late, since simulators and the command line do without it.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from unittest import mock

from marl.devices.inventory import VISIBLE


def gpu_order() -> dict[str, str]:
    """The variable by which CUDA numbers cards: as nvidia-smi does, unless the user has chosen otherwise."""
    return {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}


def use_pci_order() -> None:
    """Sets that variable. By default CUDA counts from the fastest card, and would disagree with NVML."""
    os.environ.update(gpu_order())


def prepare_determinism() -> None:
    """Sets what cuBLAS needs to repeat its results. It reads that once, at its first use."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextmanager
def counted_first(hidden: bool) -> Iterator[None]:
    """Has torch count the visible cards now: it does so once a process, at the latest in a `backward`.

    With `hidden`, it says in the block that there are none, as it would have if it had counted later.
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
    """Has torch use only kernels that repeat their results, for a block. One that has none warns."""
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
