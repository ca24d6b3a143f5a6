import os

import pytest
import torch

from marl.devices.assignment import DeviceAssignment
from marl.devices.inventory import GPU
from marl.errors import PlacementError


def test_a_process_with_no_share_sees_no_gpu_until_released(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assignment = DeviceAssignment("runner", 1, 0, [], simulated=False)
    assert assignment.report()["cuda_visible_devices"] == ""
    assert assignment.assign("perception", "auto") == "cpu"
    assignment.release()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,6"


def test_a_gpu_that_torch_cannot_use_is_announced_or_refused(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assignment = DeviceAssignment("runner", 1, 0.5, [0], simulated=False)
    try:
        assert assignment.assign("perception", "auto") == "cpu"
        assert "cannot use" in caplog.text and "cannot use" in assignment.report()["notes"][0]
        with pytest.raises(PlacementError, match="CUDA_VISIBLE_DEVICES='0'"):
            assignment.assign("policy", "cuda:0")
    finally:
        assignment.release()


def test_gpu_memory_is_capped_at_the_share_until_released(monkeypatch):
    caps = []
    monkeypatch.setattr(DeviceAssignment, "_cuda_device", lambda *_: "cuda:0")
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *cap: caps.append(cap))
    for capped in (False, True):
        assignment = DeviceAssignment("runner", 1, 0.25, [0], simulated=False, capped=capped)
        assignment.assign("perception", "auto")
        assignment.release()
    assert caps == [(0.25, "cuda:0"), (1.0, "cuda:0")] and type(caps[1][0]) is float


@pytest.mark.parametrize(("counted", "device"), [("slice", "cuda:0"), ("other", "cpu")])
def test_a_mig_slice_is_taken_for_its_gpu_but_another_gpu_is_not(monkeypatch, counted, device):
    installed = [GPU("0", 0, "GPU-own"), GPU("1", 1, "GPU-other")]
    monkeypatch.setattr("marl.devices.assignment.installed_gpus", lambda: installed)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(DeviceAssignment, "_start_cuda", lambda _: [counted])
    assignment = DeviceAssignment("runner", 1, 1, [0], simulated=False)
    try:
        assert assignment.assign("perception", "auto") == device
    finally:
        assignment.release()


def test_a_busy_gpu_is_explained():
    assignment = DeviceAssignment("runner", 2, 0.5, [0], simulated=True)
    assignment.release()
    assignment.explain(error := RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"))
    assert "runner 2" in error.__notes__[0] and "exclusive-process" in error.__notes__[0]
