"""Copies between host and GPU. Tensors are packed into one copy, since each copy to the host synchronises."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

ALIGNMENT = 8  # bytes, for the widest type


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to `device` without blocking. The caller may overwrite the source at once."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # torch caches pinned memory, and does not reuse a block until its copy has finished.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def all_to_device(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copies host tensors to `device` in one non-blocking transfer."""
    if device.type != "cuda" or not tensors:
        return [tensor.to(device) for tensor in tensors]
    return _unpacked(to_device(_packed(tensors), device), tensors)


def all_to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies tensors to the host, synchronising at most once. CPU tensors are returned unchanged."""
    if not (away := [tensor for tensor in tensors if not tensor.is_cpu]):
        return list(tensors)
    fetched = iter(_unpacked(_packed(away).cpu(), away))
    return [tensor if tensor.is_cpu else next(fetched) for tensor in tensors]


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    padding, pieces = tensors[0].new_zeros(ALIGNMENT, dtype=torch.uint8), []
    for tensor in tensors:
        if tensor.numel():
            pieces.append(tensor.detach().contiguous().view(-1).unsqueeze(-1).view(torch.uint8).view(-1))
        pieces.append(padding[: -tensor.nbytes % ALIGNMENT])
    return torch.cat(pieces)


def _unpacked(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = packed.split([ALIGNMENT * math.ceil(each.nbytes / ALIGNMENT) for each in like])
    pairs = zip(pieces, like, strict=True)
    return [piece[: each.nbytes].view(each.dtype).view(each.shape) for piece, each in pairs]
