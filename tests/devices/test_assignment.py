import os

import pytest
import torch

from marl.devices.assignment import DeviceAssignment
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
