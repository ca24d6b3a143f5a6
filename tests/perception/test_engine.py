"""Speed-ups that change a model's answers are refused. tests/test_gpu.py runs them on CUDA."""

import numpy as np
import pytest
import torch
from torch import nn

from marl.errors import ConfigError
from marl.perception.engine import Engine, SpeedUps

FRAMES = np.random.default_rng(0).random((4, 3, 8, 8), np.float32)


class Net(nn.Module):
    def __init__(self, finish=lambda maps: maps):
        super().__init__()
        self.layer, self.volume, self.finish = nn.Conv2d(3, 4, 3), nn.Conv3d(1, 1, 2), finish

    def forward(self, frames):
        return self.finish(self.layer(frames))


def second_answer(net, **wanted):
    """Returns the engine, once that answer has been held against the module's own."""
    with torch.no_grad():
        plain = net(torch.tensor(FRAMES)).numpy()
    engine = Engine("Net", net, "cpu", SpeedUps(**wanted))
    first, answer = (engine(((FRAMES,), {})) for _ in range(2))
    np.testing.assert_array_equal(first, answer)
    np.testing.assert_allclose(answer, plain, atol=5e-3 if engine.in_use.half else 1e-5, rtol=1e-5)
    assert answer.dtype == np.float32 and answer.flags.c_contiguous
    return engine


def test_convolutions_run_channels_last_unless_the_model_needs_the_usual_layout():
    plain, viewing = Net(), Net(lambda maps: maps.view(len(maps), -1))
    second_answer(plain), second_answer(viewing)
    assert plain.layer.weight.is_contiguous(memory_format=torch.channels_last)
    assert viewing.layer.weight.is_contiguous()


def test_a_second_try_gets_the_input_as_it_was():
    net = Net(lambda maps: maps.view(len(maps), -1))
    net.register_forward_pre_hook(lambda _, inputs: inputs[0].div_(4))
    plain = net(torch.tensor(FRAMES)).detach()
    np.testing.assert_allclose(
        Engine("Net", net, "cpu", SpeedUps())(((FRAMES.copy(),), {})), plain, atol=1e-5
    )


def test_half_precision_is_refused_where_it_overflows(caplog):
    assert second_answer(Net(), half=True).in_use.half and not caplog.text
    with pytest.raises(ConfigError, match="Remove half=True"):
        second_answer(Net(lambda maps: maps * 1e6 / 1e6), half=True)


def test_compiling_is_refused_where_it_differs(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda net: lambda frames: net(frames) + 0.1)
    with pytest.raises(ConfigError, match="Remove compile=True"):
        second_answer(Net(), compile=True)


@pytest.mark.parametrize(
    ("compiled", "warning"),
    [
        (lambda net: net, ""),
        (lambda net: lambda frames: open("no compiler"), "FileNotFoundError"),  # noqa: SIM115
    ],
)
def test_compiling_is_dropped_where_it_fails(monkeypatch, caplog, compiled, warning):
    monkeypatch.setattr(torch, "compile", compiled)
    assert second_answer(Net(), compile=True).in_use.compile == (not warning) and warning in caplog.text


@pytest.mark.slow
def test_the_real_compiler():
    assert second_answer(Net(torch.relu), compile=True).in_use.compile
