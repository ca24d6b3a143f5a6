"""PPO's approximate KL, clip fraction, explained variance and gradient norm. A 99 must not count."""

import math
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from gymnasium import spaces
from harness import group_of, lines, marl_says, random_stream
from torch import nn

from marl.algorithms.losses import explained_variance, policy_change
from marl.algorithms.parts import BUILT_IN
from marl.config.algorithm_settings import PPOSettings
from marl.learning.diagnostics import ACTIONS, CLIPPED, KL
from marl.learning.learner import LearnerSpec
from marl.learning.optimizer import ModuleOptimizer, ParameterGroup
from marl.runs.metrics_log import numbers
from marl.sampling.rollout import Rollout

NAMES = ("approx_kl", "clip_fraction", "explained_variance", "grad_norm")
GROUP = group_of(spaces.Discrete(2))


def test_the_policys_change_on_paper():
    log_ratio, mask = torch.tensor([2, 0.5, 1.1, 0.81, 99]).log(), torch.arange(5) < 4
    kl, clipped = policy_change(log_ratio, mask, clip=0.2)
    assert kl.item() == pytest.approx((1 - 0.5 + 0.1 - 0.19) - math.log(2 * 0.5 * 1.1 * 0.81))
    assert clipped == 2


@pytest.mark.parametrize(
    ("value", "target", "expected"),
    [([1, 3], [0, 4], 0.75), ([10, 14], [0, 4], 1), ([4, 0], [0, 4], -3), ([1, 3], [4, 4], 0)],
)
def test_the_explained_variance_on_paper(value, target, expected):
    value, target = torch.tensor([*value, -99.0]), torch.tensor([*target, 99.0])
    assert explained_variance(value, target, torch.tensor([True, True, False])) == expected


@pytest.mark.parametrize("rows", [7, 1000, 3200, 6400])
def test_equal_returns_whose_mean_is_rounded_have_no_explained_variance(rows):
    assert explained_variance(torch.rand(rows), torch.full([rows], 0.1), torch.ones(rows).bool()) == 0


def test_a_round_counts_every_action_once_and_no_skipped_update():
    module = nn.ParameterDict({"a": torch.zeros(()), "b": torch.zeros(())})
    optimizer = ModuleOptimizer(module, [ParameterGroup([module.b])], PPOSettings(grad_clip=1), 1e-8)
    for scale, *sums in [(1, 3.0, 1.0, 2), (math.nan, 99.0, 99.0, 99), (3, 1.0, 1.0, 6)]:
        loss = scale * (3 * module.a + 4 * module.b)
        optimizer.step(loss, dict(zip((KL, CLIPPED, ACTIONS), map(torch.tensor, sums), strict=True)))
    found = optimizer.end_round("team", {})
    assert [found["approx_kl"], found["clip_fraction"], found["grad_norm"]] == [4 / 8, 2 / 8, (5 + 15) / 2]
    optimizer.begin_round(0)
    assert optimizer.end_round("team", {}) == {"skipped_updates": 0}


def learner_for(rank=0, peers=1, **settings):
    """A learner whose policy is uniform, and stays so."""
    settings = PPOSettings(lr=0, num_epochs=2, compile_update=False, **settings)
    spec = LearnerSpec(settings, BUILT_IN["mappo"], None, SimpleNamespace(groups=[GROUP]), 0)
    on_cpu = SimpleNamespace(assign=lambda *_: "cpu")
    learner = BUILT_IN["mappo"].learner(spec=spec, assignment=on_cpu, rank=rank, peers=peers)
    learner.module[GROUP.name].actor.network.head.weight.data.zero_()
    return learner


def report_of(learner):
    """What it reports of one stream, and what it should: worked out from the stream's probabilities."""
    stream = random_stream(GROUP, memory_size=learner.module[GROUP.name].actor.memory_size)
    stream["present"][:, 0] = True
    acting = stream["acted"] & stream["present"]
    stream["log_prob"][~acting] = -99
    ratio = 0.5 / torch.from_numpy(stream["log_prob"][acting]).exp()
    wanted = [(ratio - 1 - ratio.log()).mean().item(), ((ratio - 1).abs() > 0.2).float().mean().item()]
    rollout = Rollout({GROUP.name: stream}, [], 40)
    return learner.learn_from(rollout, {"num_env_steps_sampled_lifetime": 40})[GROUP.name], wanted


@pytest.mark.parametrize("recurrent", [False, True])
def test_they_cover_all_minibatches_but_no_padding_or_absent_agent(recurrent):
    found, wanted = report_of(learner_for(minibatch_size=8, recurrent=recurrent, sequence_length=7))
    assert [found["approx_kl"], found["clip_fraction"]] == pytest.approx(wanted, rel=1e-5)


def test_two_learners_report_the_rows_of_both(monkeypatch):
    barrier, shares = Barrier(2, timeout=20), []

    def all_reduce(values):
        shares.append(values.clone())
        barrier.wait()
        values.copy_(shares[-2] + shares[-1])
        barrier.wait()

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    with ThreadPoolExecutor(2) as pool:
        learners = [learner_for(rank, 2, minibatch_size=4) for rank in range(2)]
        (first, wanted), (second, _) = pool.map(report_of, learners)
    assert [first["approx_kl"], first["clip_fraction"]] == pytest.approx(wanted, rel=1e-5)
    assert [first[name] for name in NAMES] == [second[name] for name in NAMES]


def test_a_run_logs_them():
    marl_says("train", "cue-matching", "algorithm=ppo", "stop.env_steps=1", "--out", "run")
    (row,) = lines("run/metrics.jsonl")
    logged = {key.removeprefix("learners/default_policy/"): value for key, value in numbers(row)}
    assert 0 < logged["approx_kl"] < 1 and 0 < logged["clip_fraction"] < 1
    assert logged["explained_variance"] < 0.5 and logged["grad_norm"] > 0
    assert not [key for key in logged if "sum/" in key]
