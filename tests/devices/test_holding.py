import os

import pytest
import torch

from marl.devices.holding import Holding
from marl.errors import PlacementError


def test_a_process_with_no_share_sees_no_gpu_until_released(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    holding = Holding("runner", 1, 0, [], simulated=False)
    assert holding.report()["cuda_visible_devices"] == ""
    assert holding.assign("perception", "auto") == "cpu"
    holding.release()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,6"


def test_a_card_that_torch_cannot_use_is_announced_or_refused(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    holding = Holding("runner", 1, 0.5, [0], simulated=False)
    try:
        assert holding.assign("perception", "auto") == "cpu"
        assert "cannot use" in caplog.text and "cannot use" in holding.report()["notes"][0]
        with pytest.raises(PlacementError, match="CUDA_VISIBLE_DEVICES='0'"):
            holding.assign("policy", "cuda:0")
    finally:
        holding.release()
