"""Limiting a process's numerical libraries to its share of the cores."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import threadpoolctl
import torch


@contextmanager
def threads_held_to(count: int, own_process: bool) -> Iterator[None]:
    """Limits torch, BLAS, OpenMP and OpenCV; in an `own_process`, also libraries that load later."""
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(threadpoolctl.threadpool_limits(count))
        torch.set_num_threads(count)
        if cv2 := sys.modules.get("cv2"):
            undo.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(count)
        if own_process:  # Ray has set OMP_NUM_THREADS
            os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(count))
            if "numba" not in sys.modules:
                os.environ.setdefault("NUMBA_NUM_THREADS", str(count))
        yield
