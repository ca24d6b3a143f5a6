"""A strict pretend CUDA GPU on a CPU build of torch. Call install() before marl builds anything.

Tensors on the "GPU" are CPU tensors of a subclass that says cuda:0, refuses NumPy and mixed
devices, and counts each copy and each wait for the GPU by the line of marl that caused it.
"""

import functools
import os
import sys
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

GPU, UUID = torch.device("cuda:0"), "11111111-2222-3333-4444-555555555555"
counts = Counter()  # (kind, file:line)
asked = []  # each call of is_available: (CUDA_VISIBLE_DEVICES, file:line)
_to = torch.Tensor.to
SAYS = {"device": GPU, "is_cuda": True, "is_cpu": False}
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


def move(tensor, *args, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    copy, here = kwargs.pop("copy", False), isinstance(tensor, OnGPU)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    there = here if device is None else device.type == "cuda"
    if here != there and tensor.numel():
        note("wait: to host" if here else "async to GPU" if non_blocking else "wait: to GPU")
    with torch._C.DisableTorchFunctionSubclass():
        layout = layout or torch.preserve_format
        moved = _to(
            tensor, None if there else device, dtype, copy=copy or here != there, memory_format=layout
        )
    return retag(moved, OnGPU) if there and moved is not tensor else moved


class OnGPU(torch.Tensor):
    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__.update(self.__dict__)
        return twin

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__" and func.__self__.__name__ in SAYS:
            return SAYS[func.__self__.__name__]
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become NumPy; call .cpu() first.")
        if name == "cpu":
            return move(args[0], "cpu")
        if name == "_has_compatible_shallow_copy_type":  # makes Module.to build new parameters
            return isinstance(args[0], OnGPU) == isinstance(args[1], OnGPU)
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
                raise RuntimeError(f"{name} got tensors on both cuda:0 and cpu.")
            if name in WAITS:
                note(f"wait: {name}")
            if (device := kwargs.get("device")) is not None:
                kwargs = kwargs | {"device": "cpu"}
            result = func(*args, **kwargs)
        if device is None or torch.device(device).type == "cuda":
            for each in tree_leaves(result):
                if type(each) is torch.Tensor and not any(each is old for old in given):
                    retag(each, OnGPU)
        return result


def _factory(make):
    @functools.wraps(make)
    def made(*args, device=None, pin_memory=False, **kwargs):
        if device is None or torch.device(device).type != "cuda":
            return make(*args, **kwargs, **({} if device is None else {"device": device}))
        if make.__name__ in ("tensor", "as_tensor"):
            if isinstance(args[0], OnGPU):
                return make(*args, **kwargs)
            note("wait: to GPU")
            return retag(make(*args, **kwargs).clone(), OnGPU)
        return retag(make(*args, **kwargs), OnGPU)

    return made


def install():
    import types

    import pynvml

    def is_available():
        frame = sys._getframe(1)
        asked.append((os.environ.get("CUDA_VISIBLE_DEVICES"), f"{frame.f_code.co_filename}:{frame.f_lineno}"))
        return frame.f_globals["__name__"].startswith("marl") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""

    def group_tensors(*arguments):  # torch does this in C++, which sees that the tensors are on the CPU
        return {
            (GPU if isinstance(group[0][0][0], OnGPU) else device, dtype): group
            for (device, dtype), group in real_groups(*arguments).items()
        }

    real_groups = torch.optim.Optimizer._group_tensors_by_device_and_dtype
    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(group_tensors)
    torch.Tensor.to = move
    torch.Tensor.cuda = lambda tensor, *_, **__: move(tensor, GPU)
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
    torch.cuda.is_available, torch.cuda.init, torch.cuda.device_count = is_available, lambda: None, lambda: 1
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid=UUID)
    torch.cuda.set_per_process_memory_fraction = lambda *_: None
    torch.backends.cudnn.is_acceptable = lambda _: False
    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetCount, pynvml.nvmlDeviceGetHandleByIndex = lambda: 1, lambda index: index
    pynvml.nvmlDeviceGetUUID, pynvml.nvmlDeviceGetName = lambda _: f"GPU-{UUID}", lambda _: "pretend"
