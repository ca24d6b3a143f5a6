"""CUDA's state in a process: which cards it has counted, which is current, and whether it repeats itself.

torch is imported late, since simulators and the command line do without it.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

# By default CUDA counts from the fastest card, and would disagree with NVML.
PCI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def use_pci_order() -> None:
    """Makes CUDA number the cards as nvidia-smi does, unless the user has chosen an order."""
    os.environ.update({name: os.environ.get(name, value) for name, value in PCI_ORDER.items()})


def count_cards() -> None:
    """Has torch count the visible cards now. It counts once a process, at the latest in a `backward`."""
    import torch

    use_pci_order()
    torch.cuda.is_available()


def as_current(device: str) -> AbstractContextManager[object]:
    """Makes this thread's bare `.cuda()` and `"cuda"` mean `device`, for a block."""
    if device in ("cpu", "cuda:0"):
        return nullcontext()
    import torch

    return torch.cuda.device(device)


@contextmanager
def deterministic() -> Iterator[None]:
    """Has torch use only kernels that repeat their results, for a block. One that has none warns."""
    import torch

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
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
