"""Faults that only a GPU shows, each brought about on the CPU or on torch's `meta` device."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import group_of
from torch import nn

import marl
from marl.algorithms.nn.actors import StochasticActor
from marl.config.algorithm_settings import PPOSettings
from marl.devices import transfer
from marl.perception.engine import Engine, SpeedUps
from marl.perception.formats import open_model
from marl.perception.torchscript import with_constants_on

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = np.random.default_rng(0).random((4, 3), np.float32)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(3, 3, bias=False), torch.ones(3).double()

    def forward(self, rows):
        return self.layer(rows) + self.shift + torch.arange(rows.shape[1])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_torchscript_models_constants_move_with_it(frozen, wrapped):
    def made():
        traced = torch.jit.trace(Shifted().eval(), torch.zeros(2, 3))
        traced = torch.jit.freeze(traced, optimize_numerics=False) if frozen else traced
        return nn.Sequential(traced) if wrapped else traced

    rows = torch.zeros(2, 3, device="meta")
    with pytest.raises(RuntimeError, match="device"):
        made().to("meta")(rows)
    assert with_constants_on("meta", made()).to("meta")(rows).is_meta


def test_a_torchscript_model_keeps_what_its_factory_gave_it_in_python():
    scripted = torch.jit.script(nn.Linear(3, 3))
    scripted.names = ["person"]
    nn.Module.register_forward_hook(scripted, lambda module, inputs, output: "hooked")
    moved = with_constants_on("cpu", scripted)
    assert moved.names == ["person"] and moved(torch.zeros(1, 3)) == "hooked"


def test_a_hub_model_that_was_saved_in_half_precision_runs_in_full():
    import transformers

    model = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1])).eval()
    model.half().save_pretrained("repo")
    images = np.random.default_rng(0).random((2, 3, 32, 32), np.float32).astype(np.float16)
    wanted = model.float()(torch.tensor(images).float()).pooler_output.detach()
    for given in (images.astype(np.float32), images):
        np.testing.assert_allclose(marl.load_model("repo")(given)["pooler_output"], wanted, atol=1e-5)


@pytest.mark.parametrize("file", ["half.pt", "half.onnx"])
def test_a_file_in_half_precision_takes_the_usual_floats(file):
    layer, example = nn.Linear(3, 2).half(), torch.tensor(ROWS).half()
    torch.jit.trace(layer, example).save("half.pt")
    torch.onnx.export(layer, (example,), "half.onnx", dynamo=False)
    np.testing.assert_allclose(marl.load_model(file)(ROWS), layer(example).detach(), atol=2e-3)


def test_an_onnx_models_inputs_stay_on_the_host():
    torch.onnx.export(layer := nn.Linear(3, 2), (torch.tensor(ROWS),), "model.onnx", dynamo=False)
    # This build of torch would fail at any copy to the GPU.
    engine = Engine("model", open_model("model.onnx", "cpu"), "cuda:0", SpeedUps())
    np.testing.assert_allclose(engine(((ROWS,), {})), layer(torch.tensor(ROWS)).detach(), atol=1e-6)


class Reader(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.gru, self.dropout = nn.GRU(2, 8, num_layers=2, dropout=0.5, batch_first=True), nn.Dropout()

    def forward(self, obs):
        return self.dropout(self.gru(obs[0].view(-1, 2, 2))[0][:, -1])


def test_a_users_gru_is_in_the_mode_that_cudnn_can_train_and_drops_nothing():
    settings = PPOSettings(model_config={"encoder": Reader})
    actor = StochasticActor(group_of(spaces.Discrete(3)), settings.architecture())
    encoder, inputs = actor.network.encoder, (torch.rand(5, 3, 4), torch.zeros(5, 3, 0), torch.ones(5, 3) > 0)
    for switch in (actor.train, actor.eval):
        switch()
        assert encoder.module.gru.training and torch.equal(encoder(*inputs), encoder(*inputs))


def test_tensors_of_any_type_and_layout_come_whole_through_one_buffer():
    tensors = [
        torch.tensor(True),
        torch.rand(3, 5).T,
        torch.zeros(2, 0),
        torch.rand(3, dtype=torch.float64),
        torch.arange(9)[2::4][:1],
        torch.rand(1).expand(3).bfloat16(),
        torch.tensor(2.5),
    ]
    for copy, tensor in zip(transfer._unpacked(transfer._packed(tensors), tensors), tensors, strict=True):
        assert copy.dtype == tensor.dtype and torch.equal(copy, tensor)
