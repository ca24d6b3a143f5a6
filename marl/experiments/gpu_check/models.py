"""The checks of vision models. Each yields its findings, and raises `Failed` if they are wrong."""

import importlib.util
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from marl.devices.assignment import DeviceAssignment, visible_at_launch
from marl.devices.context import Context, entered
from marl.devices.inventory import take_stock
from marl.experiments.gpu_check.findings import Machine, Skipped, require
from marl.experiments.gpu_check.scene import vision_model
from marl.perception import batches
from marl.perception.engine import CUDA_TOLERANCE
from marl.perception.loading import load_model
from marl.perception.model import Model

SHARE, TIMED_S = 0.05, 1.5
CROPS = np.random.default_rng(0).standard_normal((12, 3, 256, 192), np.float32)


def memory_cap(machine: Machine) -> Iterator[str]:
    """`limit_gpu_memory` caps torch's memory at the GPU share, until the share is released."""
    if not machine.is_real:
        raise Skipped("it needs a GPU")
    total, gpu = torch.cuda.get_device_properties(0).total_memory, take_stock(visible_at_launch()).gpus[0]

    def fits(share: float) -> bool:
        torch.cuda.empty_cache()
        try:
            torch.empty(int(share * total), dtype=torch.uint8, device=machine.device)
        except torch.OutOfMemoryError:
            return False
        return True

    assignment = DeviceAssignment("runner", 1, SHARE, [gpu.id], simulated=False, capped=True)
    try:
        assignment.assign("perception", "cuda:0")
        half, double = fits(SHARE / 2), fits(2 * SHARE)
    finally:
        assignment.release()
    yield f"under a share of {SHARE} of {total / 2**30:.0f} GiB, half of it fits: {half}; twice it: {double}"
    require(half and not double and fits(2 * SHARE), "the cap did not hold, or was not lifted")


def precision_and_speed(machine: Machine) -> Iterator[str]:
    """A CNN on 12 crops: full and half precision on the GPU, against the CPU."""
    on_cpu = _loaded("cpu", vision_model)
    usual = _seconds(on_cpu)
    for name, half in (("full", False), ("half", True)):
        model = _loaded(machine.device, vision_model, half=half)
        speed = f"{usual / _seconds(model):.1f} times the speed of {torch.get_num_threads()} CPU threads"
        yield from _compared(f"{name} precision, {speed}", model(CROPS), on_cpu(CROPS))
        require(model.engine.in_use.half == (half and machine.is_real), "half precision was dropped")


def torch_formats(machine: Machine) -> Iterator[str]:
    """Each of torch's own formats gives the same outputs on the GPU as the module does on the CPU."""
    module, folder, example = vision_model(), machine.folder, (torch.from_numpy(CROPS),)
    wanted = _loaded("cpu", vision_model)(CROPS)
    torch.save(vision_model().to(machine.device).state_dict(), folder / "weights.pth")
    yield from _compared(
        "weights",
        _loaded(machine.device, partial(vision_model, seed=1), folder / "weights.pth")(CROPS),
        wanted,
    )
    (traced := torch.jit.trace(module, example)).save(folder / "traced.pt")
    torch.jit.freeze(traced).save(folder / "frozen.pt")
    torch.export.save(torch.export.export(module, example), folder / "exported.pt2")
    for file in ("traced.pt", "frozen.pt", "exported.pt2"):
        yield from _compared(file, _loaded(machine.device, folder / file)(CROPS), wanted)


def onnx_format(machine: Machine) -> Iterator[str]:
    """An ONNX file gives the same outputs on the GPU as its module does on the CPU."""
    _needs("onnx", "onnxruntime")
    providers = importlib.import_module("onnxruntime").get_available_providers()
    if machine.is_real and "CUDAExecutionProvider" not in providers:
        raise Skipped("it needs onnxruntime-gpu")
    torch.onnx.export(
        vision_model(), (torch.from_numpy(CROPS),), file := machine.folder / "m.onnx", dynamo=False
    )
    yield from _compared("ONNX", _loaded(machine.device, file)(CROPS), _loaded("cpu", vision_model)(CROPS))


def hub_format(machine: Machine) -> Iterator[str]:
    """A Hugging Face model that was saved in half precision gives the same outputs on GPU and CPU."""
    _needs("transformers")
    library, repo = importlib.import_module("transformers"), machine.folder / "repo"
    library.logging.disable_progress_bar()
    library.ResNetModel(library.ResNetConfig(hidden_sizes=[32, 64], depths=[1, 1])).half().save_pretrained(
        repo
    )
    found, wanted = (_loaded(device, repo)(CROPS)["pooler_output"] for device in (machine.device, "cpu"))
    yield from _compared("a repo in half precision", found, wanted)


def _loaded(device: str, *arguments: Any, **options: Any) -> Any:
    with entered(Context(device)):
        return load_model(*arguments, **options)


def _compared(name: str, found: np.ndarray, wanted: np.ndarray) -> Iterator[str]:
    yield f"{name}: off by {np.abs(found - wanted).max() / np.abs(wanted).max():.0e} of the largest output"
    require(batches.agree(found, wanted, CUDA_TOLERANCE), f"that is above {CUDA_TOLERANCE:g}")


def _seconds(model: Model) -> float:
    for _ in range(2):
        model(CROPS)
    start, calls = time.monotonic(), 0
    while (spent := time.monotonic() - start) < TIMED_S:
        model(CROPS)
        calls += 1
    return spent / calls


def _needs(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise Skipped(f"it needs {' and '.join(missing)}")
