"""Real CUDA, without Ray: `pytest tests/test_gpu.py`."""

import sys

import numpy as np
import pytest
import torch
from harness import run
from losses import KINDS, loss_on

import marl
from marl.devices.assignment import DeviceAssignment, visible_at_launch
from marl.devices.context import Context, entered
from marl.devices.inventory import take_stock
from marl.processes import events
from marl.sampling.acting import Exploration, Request, act_together

pytestmark = pytest.mark.gpu


def layers():
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))


def test_the_inventory_agrees_with_torch():
    assert len(take_stock(visible_at_launch()).gpus) == torch.cuda.device_count()


def test_a_held_gpu_is_the_one_that_torch_uses():
    gpu = take_stock(visible_at_launch()).gpus[-1]
    assignment = DeviceAssignment("runner", 1, 0.5, [gpu.id], simulated=False)
    try:
        device = assignment.assign("perception", "cuda:0")
        assert gpu.uuid.endswith(str(torch.cuda.get_device_properties(device).uuid)) or not gpu.uuid
    finally:
        assignment.release()


def test_a_process_with_no_share_sees_no_gpu():
    script = "import torch, marl.devices.assignment as a; a.DeviceAssignment('runner', 1, 0, [], False)"
    assert run(sys.executable, "-c", f"{script}; print(torch.cuda.is_available())").stdout.strip() == "False"


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
@pytest.mark.parametrize("zipped", [True, False])
def test_weights_saved_on_cuda_load_anywhere(device, zipped):
    original, batch = layers().cuda(), np.random.default_rng(0).random((4, 3), np.float32)
    torch.save({"model": original.state_dict()}, "weights.pth", _use_new_zipfile_serialization=zipped)
    with entered(Context(device=device)):
        model = marl.load_model(layers, "weights.pth")
    assert str(next(model.module.parameters()).device) == model.device == device
    np.testing.assert_allclose(model(batch), original(torch.tensor(batch).cuda()).detach().cpu(), atol=1e-4)


def test_the_pose_net_agrees_with_the_cpu():
    from marl.envs.active_pose.vision.pose_net import CROP, WEIGHTS, PoseNet

    crops, found = np.random.default_rng(0).integers(256, size=(4, CROP, CROP, 4), dtype=np.uint8), []
    for device in ("cpu", "cuda:0"):
        with entered(Context(device=device)):
            found.append(marl.load_model(PoseNet, WEIGHTS)(crops))
    np.testing.assert_allclose(*found, atol=0.02)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_losses_and_acting_agree_with_the_cpu(kind, recurrent):
    results = []
    for device in ("cpu", "cuda:0"):
        loss, actor, stream = loss_on(device, kind, recurrent)
        first = {name: rows[:2] for name, rows in stream.items()}
        explore = Exploration(np.random.default_rng(0), 0)
        actions = act_together([Request(actor, first, first["memory"], explore)])[0].actions
        results.append([loss.item(), *actions.ravel()])
    np.testing.assert_allclose(*results, rtol=1e-2, atol=1e-3)


def test_a_capped_share_runs_out_of_memory_and_the_call_is_split():
    class Greedy(torch.nn.Module):
        def forward(self, rows):  # a hundredth of the GPU for each row
            size = torch.cuda.get_device_properties(rows.device).total_memory // 100
            return rows + torch.zeros(len(rows), size, dtype=torch.uint8, device=rows.device)[:, 0]

    assignment = DeviceAssignment(
        "runner", 1, 0.05, [take_stock(visible_at_launch()).gpus[0].id], False, capped=True
    )
    try:
        with entered(Context(device=assignment.assign("perception", "cuda:0"))):
            events.drain()
            np.testing.assert_equal(marl.load_model(Greedy, join_calls=True)(np.arange(12)), np.arange(12))
            assert {event.kind for event in events.drain()} == {"out_of_memory"}
    finally:
        assignment.release()


@pytest.mark.parametrize(("half", "compile"), [(False, False), (True, False), (False, True), (True, True)])
def test_each_speed_up_agrees_with_full_precision(half, compile, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def net():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 4, 3))

    with entered(Context(device="cuda:0")):
        model = marl.load_model(net, half=half, compile=compile)
    # One buffer, written again at once: a staged copy that ran late would show.
    random, frames = np.random.default_rng(0), np.zeros((24, 3, 64, 64), np.float32)
    for size in (24, 24, 7, 24):
        frames[:] = random.random(frames.shape)
        plain = net()(torch.tensor(frames[:size])).detach()
        np.testing.assert_allclose(model(frames[:size]), plain, atol=5e-3 if half else 1e-4)
    assert model.engine.in_use[:2] == (half, compile)
    assert model.module[0].weight.is_contiguous(memory_format=torch.channels_last)
