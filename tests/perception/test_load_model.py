import argparse
import functools
import os
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from fakes import save_on_cuda
from torch import nn

import marl
from marl.devices.context import Context, entered
from marl.envs.active_pose.vision.pose_net import CROP, WEIGHTS, PoseNet
from marl.envs.doom_team.features import ResNetStages
from marl.errors import EnvError, WeightsError
from marl.perception import loading
from marl.processes import events


def net():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


SAVERS = {
    "zip on cuda:3": save_on_cuda,
    "old format on cuda:3": functools.partial(save_on_cuda, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
    "DataParallel": lambda state, path: save_on_cuda(prefixed("module.", state), path),
    "compiled DDP": lambda state, path: torch.save(prefixed("_orig_mod.module.", state), path),
    "Lightning": lambda state, path: torch.save({"state_dict": prefixed("model.", state)}, path),
    "training script": lambda state, path: save_on_cuda(
        {
            "ema": net().state_dict(),
            "model": prefixed("module.", state),
            "optimizer": torch.optim.Adam(net().parameters()).state_dict(),
            "best": np.float64(0.5),
            "history": np.arange(3),
            "args": argparse.Namespace(lr=0.1),
        },
        path,
    ),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_weights_load_as_people_save_them(saver):
    original, batch = net().eval(), np.random.default_rng(0).random((4, 3))
    SAVERS[saver](original.state_dict(), "weights.bin")
    model = marl.load_model(net, weights="weights.bin")
    assert model.device == "cpu"
    np.testing.assert_allclose(model(batch), original(torch.tensor(batch).float()).detach(), rtol=1e-6)


@pytest.mark.skipif(torch.cuda.device_count() > 3, reason="has that GPU")
def test_the_cuda_files_here_really_break_a_bare_load():
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(save_on_cuda(net().state_dict(), "weights.pth"))


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_objects_need_the_opt_in():
    original = net()
    torch.save(original, "whole.pth")
    torch.save({"state_dict": original.state_dict(), "extra": Planted()}, "planted.pth")
    for name in ("whole.pth", "planted.pth"):
        with pytest.raises(WeightsError, match=r"run code.*trust_pickle=True"):
            marl.load_model(net, name)
    assert not Path("ran").exists()
    assert marl.load_model(net, "whole.pth", trust_pickle=True).module[0].weight.equal(original[0].weight)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no weights file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_text("<html>Not found</html>"), "damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: torch.save({"epoch": 3}, path), "no state dict"),
        (lambda path: torch.save(nn.Sequential(nn.Linear(3, 2)).state_dict(), path), "Missing key"),
    ],
)
def test_bad_files_are_named(write, message):
    write(Path("bad.pth"))
    with pytest.raises(WeightsError, match=f"(?s){message}"):
        marl.load_model(net, "bad.pth")


def test_envs_share_a_model_only_when_it_is_the_same_model():
    class Env:
        def __init__(self, width):
            self.width, self.unrelated = width, object()
            self.models = [
                marl.load_model(lambda: nn.Linear(self.width, 1)),
                marl.load_model(lambda: nn.Linear(width, 1)),
                marl.load_model(functools.partial(nn.Linear, width, 1)),
                marl.load_model(self.build),
            ]

        def build(self):
            return nn.Linear(self.width, 1)

    for first, same, other in zip(Env(2).models, Env(2).models, Env(3).models, strict=True):
        assert first is same
        assert other.module.in_features == 3


def test_outputs_keep_their_structure_and_inputs_may_be_views():
    class Heads(nn.Module):
        def forward(self, frames, scale):
            assert torch.is_inference_mode_enabled() and frames.dtype == torch.uint8
            return {"sum": frames.sum(1) * scale, "both": (frames, None)}

    frames = np.frombuffer(bytes(range(6)), np.uint8).reshape(2, 3)[:, ::-1]
    result = marl.load_model(Heads)(frames, scale=2)
    assert result["sum"].tolist() == [6, 24] and result["both"][0].tolist() == frames.tolist()


def test_the_pose_net_runs_wholly_on_the_assigned_device():
    with entered(Context(device="meta")):
        model = marl.load_model(PoseNet, WEIGHTS)
    joints = model.engine.forward(((np.zeros((2, CROP, CROP, 4), np.uint8),), {}), model.engine.in_use)
    assert (model.device, joints.device.type, joints.shape) == ("meta", "meta", (2, 14, 3))


@pytest.mark.parametrize(("kind", "frame"), [(PoseNet, (CROP, CROP, 4)), (ResNetStages, (120, 160, 3))])
def test_the_bundled_models_declare_independent_rows_and_have_them(kind, frame):
    model, frames = (
        marl.load_model(kind),
        np.random.default_rng(0).integers(256, size=(3, *frame), dtype="u1"),
    )
    frames[0] //= 128
    assert model.independent_rows
    np.testing.assert_allclose(model(frames)[:1], model(frames[:1]), atol=1e-5)


class Cramped(nn.Module):
    """Runs out of GPU memory above 3 rows."""

    def __init__(self, pooled=False):
        super().__init__()
        self.sizes, self.pooled = [], pooled

    def forward(self, rows, shift):
        self.sizes.append(len(rows))
        if len(rows) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return {"sum": rows.sum() if self.pooled else rows.sum(1) + shift, "label": "fine"}


def test_running_out_of_memory_is_retried_in_smaller_batches():
    model, rows = marl.load_model(Cramped, join_calls=True), np.arange(20.0).reshape(10, 2)
    events.drain()
    for _ in range(2):
        np.testing.assert_equal(model(rows, shift=1), {"sum": rows.sum(1) + 1, "label": "fine"})
    assert model.module.sizes == [10, 5, 3, 3, 3, 1, 3, 3, 3, 1]
    assert [event.kind for event in events.drain()] == ["out_of_memory"] * 2
    with pytest.raises(MemoryError, match="a row for each input"):
        marl.load_model(lambda: Cramped(pooled=True), join_calls=True)(rows, 0)


def test_a_call_whose_rows_may_affect_each_other_is_never_split():
    with pytest.raises(torch.OutOfMemoryError, match="join_calls=True"):
        marl.load_model(Cramped)(np.ones((4, 2)), 0)


def test_a_push_is_refused_where_two_models_have_one_name():
    loading.end_run(None)
    marl.load_model(lambda: nn.Linear(1, 1)), marl.load_model(lambda: nn.Linear(2, 2))
    torch.save(nn.Linear(2, 2).state_dict(), "new.pth")
    with open("new.pth", "rb") as file, pytest.raises(WeightsError, match="Several models are named Linear"):
        loading.model_for(None, file.read(), None)


def test_a_model_may_be_allowed_its_infinities():
    with entered(Context()):
        with pytest.raises(EnvError, match="check_finite=False"):
            marl.load_model(nn.Identity)(np.array([-np.inf]))
        assert marl.load_model(nn.Identity, check_finite=False)(np.array([-np.inf])) == -np.inf


class Joints(torch.nn.Linear):
    def __init__(self, options):
        super().__init__(3, options.joints)


class Holder:
    def __init__(self, joints):
        self.options = argparse.Namespace(joints=joints, device="cpu")

    def build(self):
        return Joints(self.options).to(self.options.device)

    def factories(self):
        options = self.options
        return [
            lambda: Joints(options).to(options.device),
            lambda: Joints(self.options).to(self.options.device),
            lambda: next(Joints(options) for _ in options.device),
            lambda: self.build(),
            self.build,
            lambda: torch.nn.Linear(3, JOINTS),
        ]


JOINTS = 0


@pytest.mark.parametrize("way", range(6))
def test_factories_share_a_model_only_if_all_that_they_use_is_equal(way, monkeypatch):
    models = []
    for joints in (14, 17, 14):
        monkeypatch.setitem(globals(), "JOINTS", joints)
        models.append(marl.load_model(Holder(joints).factories()[way]).module)
    assert [model.out_features for model in models] == [14, 17, 14] and models[0] is models[2]


def test_onnx_runtimes_lack_of_memory_splits_a_batch_too():
    from onnxruntime.capi.onnxruntime_pybind11_state import RuntimeException

    class Arena(nn.Module):
        def forward(self, rows):
            if len(rows) > 2:
                raise RuntimeException("Failed to allocate memory for requested buffer of size 64")
            return rows + 1

    assert marl.load_model(Arena, join_calls=True)(np.arange(5.0)).tolist() == [1, 2, 3, 4, 5]
    assert events.drain()[-1].kind == "out_of_memory"


def test_a_program_that_was_exported_on_a_gpu_opens_without_one():
    net, rows = nn.Linear(3, 2), torch.rand(4, 3)
    torch.export.save(torch.export.export(net, (rows,)), "cpu.pt2")
    save_on_cuda(((rows,), {}), "inputs.pt")
    with zipfile.ZipFile("cpu.pt2") as archive, zipfile.ZipFile("gpu.pt2", "w") as edited:
        for name in archive.namelist():
            content = archive.read(name).replace(b'"cpu", "index": null', b'"cuda", "index": 1')
            edited.writestr(name, Path("inputs.pt").read_bytes() if "sample_inputs" in name else content)
    assert b'"cuda", "index": 1' in Path("gpu.pt2").read_bytes()
    np.testing.assert_allclose(marl.load_model("gpu.pt2")(rows.numpy()), net(rows).detach(), rtol=1e-6)


@pytest.fixture
def transformers(monkeypatch):
    library = mock.Mock(spec=["AutoConfig", "AutoModel", "AutoModelForImageClassification"])
    monkeypatch.setattr("marl.perception.formats._optional", lambda *_: library)
    Path("repo").mkdir()
    return library


def test_a_timm_repo_keeps_its_head_except_as_a_backbone(transformers):
    from marl.perception.formats import open_model

    config = mock.Mock(architectures=None, model_type="timm_wrapper", num_labels=1000)
    transformers.AutoConfig.from_pretrained.return_value = config
    transformers.AutoModel.from_pretrained.return_value = headless = nn.Identity()
    transformers.AutoModelForImageClassification.from_pretrained.return_value = classifier = nn.Identity()
    assert open_model("repo", "cpu") is classifier and open_model("repo", "cpu", timm_head=False) is headless


def test_a_broken_library_under_transformers_is_named_by_its_own_error(transformers):
    error = ModuleNotFoundError("Could not import module 'RTDetr'.")
    error.__cause__ = RuntimeError("operator torchvision::nms does not exist")
    transformers.AutoConfig.from_pretrained.side_effect = error
    with pytest.raises(WeightsError, match=r"torchvision::nms does not exist.*suit each other"):
        marl.load_model("repo")


def test_a_generator_expression_over_self_does_not_stop_sharing():
    def factory(self):
        return lambda: nn.Sequential(*(nn.Linear(self.options.joints, 1) for _ in range(2)))

    first, same, other = (marl.load_model(factory(Holder(joints))) for joints in (3, 3, 4))
    assert first is same is not other
