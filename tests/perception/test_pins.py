"""What identifies a model's weights. tests/faults/test_vision_weights.py holds runs to them."""

import itertools
import os
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import marl
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.tiers.calibration import Calibrated
from marl.envs.active_pose.vision.pose_net import WEIGHTS
from marl.errors import WeightsError
from marl.perception import loading
from marl.perception.engine import SpeedUps
from marl.perception.served import ServedModel
from marl.perception.store import ModelStore
from marl.processes.watchdog import Watchdog

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = torch.ones(1, 64)


def layer(level=1.0):
    made = nn.Linear(64, 64, bias=False).eval()
    nn.init.constant_(made.weight, 1)
    made.weight.data[-1, -1] = level
    return made


def digest_of(*arguments):
    loading.end_run(None)
    return marl.load_model(*arguments).identity.sha256


def frozen(module):
    torch.jit.freeze(torch.jit.trace(module, ROWS)).save("model.pt")


def with_data_beside(module):
    import onnx

    torch.onnx.export(module, (ROWS,), "whole.onnx", dynamo=False)
    Path("weights.bin").unlink(missing_ok=True)
    onnx.save(onnx.load("whole.onnx"), "model.onnx", save_as_external_data=True, location="weights.bin")


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.load("model.pt")["weight"]


def saved(module):
    torch.save(module.state_dict(), "model.pt")


def loading_its_own():
    (module := layer()).load_state_dict(torch.load("model.pt"))
    return module


@pytest.mark.parametrize(
    ("write", "arguments"),
    [
        (saved, (layer, "model.pt")),
        (saved, (loading_its_own,)),
        (saved, (Bare,)),
        (frozen, ("model.pt",)),
        (frozen, (lambda: torch.jit.load("model.pt"),)),
        (with_data_beside, ("model.onnx",)),
    ],
)
def test_one_changed_weight_changes_the_digest(write, arguments):
    write(layer())
    first = digest_of(*arguments)
    assert digest_of(*arguments) == first
    write(layer(2))
    assert digest_of(*arguments) != first


def test_the_same_weights_in_another_format_are_the_same_model():
    torch.save({"epoch": 3, "state_dict": layer(2).state_dict()}, "a.pth")
    safetensors.torch.save_file(layer(2).state_dict(), "b.safetensors")
    assert digest_of(layer, "a.pth") == digest_of(layer, "b.safetensors") == digest_of(partial(layer, 2))


def test_weights_that_stay_random_are_the_same_everywhere_and_draw_nothing():
    digests = set()
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        digests.add(digest_of(partial(nn.Linear, 3, 3)))
        assert torch.get_rng_state().equal(before)
    assert len(digests) == 1


def test_a_file_that_is_replaced_with_its_time_kept_is_read_again():
    saved(layer(1))
    first, stat = marl.load_model(layer, "model.pt"), os.stat("model.pt")
    saved(layer(2))
    os.utime("model.pt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert [model(ROWS.numpy())[0, -1] for model in (first, marl.load_model(layer, "model.pt"))] == [64, 65]


def test_a_repo_is_known_by_its_content_and_a_revision_can_be_named(monkeypatch):
    import transformers

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.path.abspath("hub"))
    repo, commits = Path("hub/models--lab--eyes"), [digit * 40 for digit in "abcd"]
    first, readme, activation, retrained = (repo / "snapshots" / commit for commit in commits)
    for folder in (first, retrained):
        transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1])).save_pretrained(
            folder
        )
    shutil.copytree(first, readme), shutil.copytree(first, activation)
    (activation / "config.json").write_text((first / "config.json").read_text().replace("relu", "gelu"))
    (repo / "refs").mkdir()
    digests = []
    for commit in commits:
        (repo / "refs/main").write_text(commit)
        digests.append(digest_of("hf:lab/eyes"))
        assert marl.load_model("hf:lab/eyes").identity.revision == commit
    assert digest_of(f"hf:lab/eyes@{commits[0]}") == digests[0] == digests[1] and len(set(digests)) == 3


def test_a_calibration_belongs_to_the_weights_in_use():
    @dataclass
    class Fit:
        number: np.ndarray

    def calibrated():
        return Calibrated(Fit, "test", Options.check({}), lambda: Fit(np.array([next(fits)])))

    fits = itertools.count()
    loading.end_run(None)
    first = calibrated()
    loading.push(None, {f"PoseNet({WEIGHTS.name})": safetensors.torch.save(retrained())})
    assert first.current().number == 1
    loading.end_run(None)
    assert calibrated().current().number == 0


def retrained():
    return safetensors.torch.load_file(WEIGHTS) | {"hint.bias": torch.zeros(48)}


def test_a_server_that_restarts_gives_the_same_answers_or_none():
    store = ModelStore("cpu", Watchdog())
    saved(layer(1))
    model = ServedModel(partial(store.ask, 0), layer, Path("model.pt"), False, SpeedUps())
    store.models.clear()
    assert model(np.ones((1, 64)))[0, -1] == 64
    saved(layer(2))
    store.models.clear()
    with pytest.raises(WeightsError, match=r"Put back model\.pt"):
        model(np.ones((1, 64)))
    saved(layer(1))
    model.offer(safetensors.torch.save(layer(3).state_dict()), take=True)
    saved(layer(2))
    store.models.clear()
    assert model(np.ones((1, 64)))[0, -1] == 66
