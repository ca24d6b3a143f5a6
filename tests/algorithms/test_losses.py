import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import group_of
from losses import KINDS, loss_on

from marl.algorithms.actors import QActor
from marl.algorithms.losses import clipped_policy_loss, lambda_returns
from marl.algorithms.mixers import Mixer, MonotonicMixer, SumMixer
from marl.algorithms.networks import Normalizer
from marl.algorithms.objectives import QObjective
from marl.algorithms.settings import QSettings


def column(*values):
    return torch.tensor(values)[None, :, None]


def test_lambda_returns_on_paper():
    # Two steps that terminate; one cut short, and its last observation; one at the end of the data.
    reward, next_value = column(1.0, 2, 3, 99, 4), column(10.0, 99, 20, 99, 30)
    terminated, acted = column(False, True, False, False, False), column(True, True, True, False, True)
    returns = lambda_returns(reward, terminated, acted, next_value, gamma=0.5, lambda_=0.25)
    assert returns.flatten().tolist() == [1 + 0.5 * (0.75 * 10 + 0.25 * 2), 2, 3 + 0.5 * 20, 0, 4 + 0.5 * 30]


@pytest.mark.parametrize("length", [1, 2, 7, 64, 101])
def test_lambda_returns_match_the_plain_recursion(length):
    torch.manual_seed(length)
    reward, value = torch.randn(2, 1, length, 1, dtype=torch.float64)
    terminated, acted = torch.rand(1, length, 1) < 0.05, torch.rand(1, length, 1) < 0.95
    returns = lambda_returns(reward, terminated, acted, value, 0.99, 0.9).flatten()
    later = None
    for time in reversed(range(length)):
        ahead = value[0, time] if later is None else 0.1 * value[0, time] + 0.9 * later
        later = reward[0, time] + 0.99 * ahead * ~terminated[0, time] if acted[0, time] else None
        assert returns[time].item() == pytest.approx(0 if later is None else later.item(), abs=1e-5)


def test_the_clipped_loss_on_paper():
    log_ratio = torch.tensor([math.log(2), math.log(2), math.log(0.5), 99])
    loss = clipped_policy_loss(
        log_ratio, torch.tensor([1.0, -1, -1, 99]), torch.tensor([True, True, True, False]), 0.2
    )
    assert loss.item() == pytest.approx(-(1.2 - 2 - 0.8) / 3)


@pytest.mark.parametrize(
    ("mixer", "double_q", "expected"),
    [
        (SumMixer(), True, (2 + 3 - (1 + 0.5 * (10 + 20))) ** 2 / 2),
        (SumMixer(), False, (2 + 3 - (1 + 0.5 * (30 + 30))) ** 2 / 2),
        (Mixer(), True, ((2 - (1 + 0.5 * 10)) ** 2 + (3 - (1 + 0.5 * 20)) ** 2) / 4),
    ],
)
def test_the_q_loss_on_paper(mixer, double_q, expected):
    settings = QSettings(gamma=0.5, double_q=double_q)
    actor = QActor(group_of(spaces.Discrete(3), agents=2), settings.architecture())
    objective = QObjective(actor, mixer, settings)
    for network, values in ((actor, [1.0, 2, 3]), (objective.target_actor, [30.0, 10, 20])):
        network.network.head.weight.data.zero_()
        network.network.head.bias.data = torch.tensor(values)
    mask = torch.ones(1, 2, 2, 3, dtype=torch.bool)
    mask[0, 1, 0, 2] = False  # the first agent's best next action is illegal
    rows = {
        "obs": torch.zeros(1, 2, 2, 4),
        "present": torch.ones(1, 2, 2, dtype=torch.bool),
        "action_mask": mask,
        "action": torch.tensor([[[[1], [2]], [[0], [0]]]]),
        "reward": torch.tensor([[1.0, 99]]),
        "terminated": torch.tensor([[False, True]]),
        "acted": torch.tensor([[True, True]]),
    }
    assert objective.loss(actor, rows)[0].item() == pytest.approx(expected)


def test_the_mixer_is_monotonic_and_uses_the_state():
    torch.manual_seed(0)
    values, state = torch.randn(50, 2, 3, requires_grad=True), torch.randn(50, 2, 5)
    mixer, present = MonotonicMixer(group_of(spaces.Discrete(2)), 8), torch.ones(50, 2, 3, dtype=torch.bool)
    total = mixer(values, {"state": state, "present": present})
    total.sum().backward()
    assert (values.grad > 0).all()
    assert not total.allclose(mixer(values, {"state": -state, "present": present}))


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("kind", KINDS)
class TestEveryLoss:
    def test_runs_on_the_meta_device(self, kind, recurrent):
        loss, actor = loss_on("meta", kind, recurrent)
        assert loss.is_meta and all(parameter.grad.is_meta for parameter in actor.parameters())

    def test_ignores_garbage_in_absent_agents_and_padding(self, kind, recurrent):
        def spoil(stream):
            unused = ~stream["present"] | ~stream["acted"][:, None]
            stream["obs"][~stream["present"]] = 1e6
            stream["action"][unused], stream["log_prob"][unused] = 77, 1e6
            stream["reward"][~stream["acted"]] = 1e6

        assert loss_on("cpu", kind, recurrent, spoil)[0].item() == loss_on("cpu", kind, recurrent)[0].item()


def test_the_normaliser_matches_the_whole_data():
    data, normalizer = (
        np.random.default_rng(0).normal(1000, [0.01, 5, 0], (90, 3)).astype(np.float32),
        Normalizer(3),
    )
    counted = np.arange(90) % 3 > 0
    for part in np.split(np.arange(90), [10, 11]):
        normalizer.update(torch.tensor(data[part]), torch.tensor(counted[part]))
    np.testing.assert_allclose(normalizer.mean, data[counted].mean(0), rtol=1e-6)
    np.testing.assert_allclose(normalizer.variance, data[counted].var(0), rtol=0.02)
    np.testing.assert_allclose(normalizer(torch.tensor(data[counted])).std(0), [1, 1, 0], atol=0.05)
