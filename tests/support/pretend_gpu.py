"""Two strict pretend CUDA GPUs on a CPU build of torch. Call install() before marl builds anything.

Tensors on a "GPU" are CPU tensors of a subclass that says cuda:0 or cuda:1, refuses NumPy and mixed
devices, and counts each copy and each wait for the GPU by the line of marl that caused it. The cards are
counted as CUDA and torch 2.9 count them.
"""

import functools
import os
import sys
import threading
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

UUIDS = ["11111111-2222-3333-4444-555555555555", "66666666-7777-8888-9999-000000000000"]
counted = []  # the UUID of each ordinal, fixed when CUDA first looks
_thread = threading.local()
counts = Counter()  # (kind, file:line)
asked = []  # each call of is_available: (CUDA_VISIBLE_DEVICES, file:line)
_to = torch.Tensor.to
WAITS = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "nonzero",
    "masked_select",
    "equal",
}


def note(kind):
    frame = sys._getframe(1)
    while frame and ("/site-packages/" in (file := frame.f_code.co_filename) or file == __file__):
        frame = frame.f_back
    counts[kind, f"{os.path.basename(file)}:{frame.f_lineno}" if frame else "?"] += 1


def retag(tensor, kind):
    tensor.__class__ = kind
    return tensor


def kind_on(device):
    """The class of this device's tensors. A bare `cuda` is the thread's current device."""
    if (device := torch.device(device)).type != "cuda":
        return torch.Tensor
    ordinal = getattr(_thread, "ordinal", 0) if device.index is None else device.index
    if ordinal >= len(counted or _visible()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return (OnGPU, OnSecondGPU)[ordinal]


def kind_of(tensor):
    return next((kind for kind in (OnSecondGPU, OnGPU) if isinstance(tensor, kind)), torch.Tensor)


def _visible():
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    return [UUIDS[int(entry)] for entry in entries if entry]


class _Current:
    def __init__(self, device):
        self._ordinal = kind_on(device).DEVICE.index

    def __enter__(self):
        self._before, _thread.ordinal = getattr(_thread, "ordinal", 0), self._ordinal

    def __exit__(self, *_):
        _thread.ordinal = self._before


def move(tensor, *args, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    copy, here = kwargs.pop("copy", False), isinstance(tensor, OnGPU)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    kind = kind_of(tensor) if device is None else kind_on(device)
    there, moves = kind is not torch.Tensor, kind is not kind_of(tensor)
    if here != there and tensor.numel():
        note("wait: to host" if here else "async to GPU" if non_blocking else "wait: to GPU")
    with torch._C.DisableTorchFunctionSubclass():
        layout = layout or torch.preserve_format
        moved = _to(tensor, None if there else device, dtype, copy=copy or moves, memory_format=layout)
    return retag(moved, kind) if there and moved is not tensor else moved


class OnGPU(torch.Tensor):
    DEVICE = torch.device("cuda:0")

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__.update(self.__dict__)
        return twin

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        says = {"device": cls.DEVICE, "is_cuda": True, "is_cpu": False}
        if name == "__get__" and func.__self__.__name__ in says:
            return says[func.__self__.__name__]
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become NumPy; call .cpu() first.")
        if name == "cpu":
            return move(args[0], "cpu")
        if name == "_has_compatible_shallow_copy_type":  # makes Module.to build new parameters
            return kind_of(args[0]) is kind_of(args[1])
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        with torch._C.DisableTorchFunctionSubclass():
            on_host = [each for each in given if not isinstance(each, OnGPU) and each.ndim]
            if name == "copy_" and isinstance(args[0], OnGPU) != isinstance(args[1], OnGPU):
                note("wait: to GPU" if isinstance(args[0], OnGPU) else "wait: to host")
            elif name in ("__getitem__", "__setitem__") and isinstance(args[0], OnGPU):
                for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                    if isinstance(index, list) or any(index is each for each in on_host):
                        note("wait: index to GPU")
                    elif getattr(index, "dtype", None) is torch.bool:
                        note("wait: mask")
            elif on_host:
                raise RuntimeError(f"{name} got tensors on both {cls.DEVICE} and cpu.")
            if name != "copy_" and {OnGPU, OnSecondGPU} <= set(map(kind_of, given)):
                raise RuntimeError(f"{name} got tensors on both cuda:0 and cuda:1.")
            if name in WAITS:
                note(f"wait: {name}")
            if (device := kwargs.get("device")) is not None:
                kwargs = kwargs | {"device": "cpu"}
            result = func(*args, **kwargs)
        if device is None or torch.device(device).type == "cuda":
            for each in tree_leaves(result):
                if type(each) is torch.Tensor and not any(each is old for old in given):
                    retag(each, kind_on(device or cls.DEVICE))
        return result


class OnSecondGPU(OnGPU):
    DEVICE = torch.device("cuda:1")


def _factory(make):
    @functools.wraps(make)
    def made(*args, device=None, pin_memory=False, **kwargs):
        if device is None or torch.device(device).type != "cuda":
            return make(*args, **kwargs, **({} if device is None else {"device": device}))
        if make.__name__ in ("tensor", "as_tensor"):
            if isinstance(args[0], OnGPU):
                return move(make(*args, **kwargs), device)
            note("wait: to GPU")
            return retag(make(*args, **kwargs).clone(), kind_on(device))
        return retag(make(*args, **kwargs), kind_on(device))

    return made


def install():
    import types

    import pynvml

    def is_available():
        frame = sys._getframe(1)
        asked.append((os.environ.get("CUDA_VISIBLE_DEVICES"), f"{frame.f_code.co_filename}:{frame.f_lineno}"))
        if available := frame.f_globals["__name__"].startswith("marl") and bool(_visible()):
            counted[:] = counted or _visible()
        return available

    def device_count():  # it follows the variable until CUDA has started, and then keeps its first answer
        if started:
            return started.setdefault("count", len(_visible()))
        return len(_visible())

    def get_device_properties(ordinal):
        assert ordinal < device_count(), "Invalid device id"
        return types.SimpleNamespace(uuid=counted[ordinal])

    def group_tensors(*arguments):  # torch does this in C++, which sees that the tensors are on the CPU
        return {
            (group[0][0][0].device, dtype): group for (_, dtype), group in real_groups(*arguments).items()
        }

    started = {}
    real_groups = torch.optim.Optimizer._group_tensors_by_device_and_dtype
    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(group_tensors)
    torch.Tensor.to = move
    torch.Tensor.cuda = lambda tensor, device="cuda", **_: move(tensor, device or "cuda")
    for name in [
        "tensor",
        "as_tensor",
        "zeros",
        "ones",
        "empty",
        "full",
        "arange",
        "linspace",
        "eye",
        "rand",
        "randn",
        "randint",
        "empty_like",
    ]:
        setattr(torch, name, _factory(getattr(torch, name)))
    torch.cuda.is_available, torch.cuda.init = is_available, lambda: started.update(started=True)
    torch.cuda.device_count, torch._C._cuda_getDeviceCount = device_count, lambda: len(counted)
    torch.cuda.get_device_properties, torch.cuda.device = get_device_properties, _Current
    torch.cuda._is_compiled = lambda: False  # torch would tell by the function above
    torch.cuda.set_per_process_memory_fraction = lambda *_: None
    torch.backends.cudnn.is_acceptable = lambda _: False
    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetCount, pynvml.nvmlDeviceGetHandleByIndex = lambda: 2, lambda index: index
    pynvml.nvmlDeviceGetUUID, pynvml.nvmlDeviceGetName = (
        lambda card: f"GPU-{UUIDS[card]}",
        lambda _: "pretend",
    )
    pynvml.nvmlDeviceGetComputeMode = lambda _: pynvml.NVML_COMPUTEMODE_DEFAULT
