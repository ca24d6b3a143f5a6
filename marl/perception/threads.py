"""Limiting a process's numerical libraries to its share of the cores."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import threadpoolctl
import torch

_holds: list[list[int]] = []  # the active limits, each in a list so that it has its own identity
_undo = ExitStack()


@contextmanager
def threads_held_to(count: int, own_process: bool) -> Iterator[None]:
    """Limits the threads of torch, BLAS, OpenMP and OpenCV to `count` for a block.

    With `own_process`, libraries that load later are limited too. Blocks may overlap and end in any order.
    """
    _holds.append(hold := [count])
    _apply_latest()
    if own_process:  # Ray has set OMP_NUM_THREADS
        os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(count))
        if "numba" not in sys.modules:
            os.environ.setdefault("NUMBA_NUM_THREADS", str(count))
    try:
        yield
    finally:
        _holds[:] = [each for each in _holds if each is not hold]
        _apply_latest()


def _apply_latest() -> None:
    _undo.close()
    if _holds:
        (count,) = _holds[-1]
        _undo.callback(torch.set_num_threads, torch.get_num_threads())
        _undo.enter_context(threadpoolctl.threadpool_limits(count))
        torch.set_num_threads(count)
        if cv2 := sys.modules.get("cv2"):
            _undo.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(count)
