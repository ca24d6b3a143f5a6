"""A model server's work, without Ray."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from marl.perception.engine import SpeedUps
from marl.perception.served import ServedModel
from marl.perception.store import ModelStore
from marl.processes.watchdog import Watchdog


class Slow(nn.Module):
    independent_rows = True

    def __init__(self, pooled=False):
        super().__init__()
        self.pooled = pooled

    def forward(self, rows, factor=1):
        time.sleep(0.02)
        if (rows < 0).any():
            raise ValueError("a negative row")
        return rows.sum() if self.pooled else rows * factor


def served(store, factory, caller=0):
    return ServedModel(partial(store.ask, caller), factory, None, False, SpeedUps())


def at_once(store, factory, calls):
    """Each call ten times, from a runner of its own. Returns futures of the last results."""

    def runner(caller):
        model = served(store, factory, caller)
        return [model(*calls[caller]) for _ in range(10)][-1]

    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(runner, caller) for caller in range(len(calls))]


def test_runners_calls_are_joined_and_each_gets_its_own_rows():
    store = ModelStore("cpu", Watchdog())
    calls = [(np.full((size, 2), size), 3) for size in (1, 2, 4)] + [
        (np.ones((1, 2)), 5),
        (np.ones((1, 7)), 3),
    ]
    for (rows, factor), answer in zip(calls, at_once(store, Slow, calls), strict=True):
        np.testing.assert_equal(answer.result(), rows * factor)
    assert len(store.models) == 1 and store.calls == 50 and store.batches < 42


def test_one_bad_call_fails_alone_and_pooled_outputs_are_not_mixed():
    store = ModelStore("cpu", Watchdog())
    good, bad = at_once(store, Slow, [(np.ones(2),), (-np.ones(2),)])
    assert good.result().tolist() == [1, 1] and isinstance(bad.exception(), ValueError)
    answers = at_once(store, lambda: Slow(pooled=True), [(np.ones(2),), (np.ones(3),)])
    assert [answer.result() for answer in answers] == [2, 3]


class Centred(Slow):
    independent_rows = False

    def forward(self, rows):
        return super().forward(rows) - 1e-6 * rows.mean()


def test_a_model_that_declares_nothing_gets_each_call_alone():
    store = ModelStore("cpu", Watchdog())
    dark, _ = at_once(store, Centred, [(np.zeros((1, 2)),), (np.ones((1, 2)),)])
    assert dark.result().tolist() == [[0, 0]] and store.calls == store.batches == 20


class Scene:
    step = reset = None

    def __init__(self):
        self.width, self.socket = 3, socket.socket()

    def build(self):
        return nn.Linear(self.width, 1)

    def tangled(self):
        torch.manual_seed(0)
        return nn.Linear(3 * bool(self.socket), 1)


@pytest.mark.parametrize(
    "factory_of",
    [
        lambda env: lambda: nn.Linear(env.width, 1),
        lambda env: env.build,
        lambda env: lambda: env.build(),
        lambda env: partial(Scene.build, env),
        lambda env: env.tangled,
    ],
)
def test_factories_that_hold_their_env_reach_the_server(factory_of):
    store, scene = ModelStore("cpu", Watchdog()), Scene()
    with scene.socket:
        model = served(store, factory_of(scene))
        first = model(np.ones((2, 3)))
    assert first.shape == (2, 1) and model.name == "Linear"
