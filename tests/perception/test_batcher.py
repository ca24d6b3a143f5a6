"""Envs on threads of their own call one model, and know nothing of each other."""

import threading
import time
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from harness import batch_of

import marl
from marl.envs.games import CueMatching
from marl.perception import batcher, loading

ENVS = 6


@pytest.fixture(autouse=True)
def _patient_even_on_a_busy_machine(monkeypatch):
    monkeypatch.setattr(batcher, "SHORTEST_WAIT_S", 20)
    monkeypatch.setattr(batcher, "LONGEST_WAIT_S", 20)
    loading.end_run(None)


class Net(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.sizes = function, []

    def forward(self, rows):
        self.sizes.append(len(rows))
        if (rows < 0).any():
            raise ValueError("a negative row")
        return self.function(rows)


def play(step, steps=6, function=lambda rows: 2 * rows, join_calls=True, **declared):
    """`step(model, env)` runs in each env's step. Returns the batch sizes of each, and the faults."""

    class Scene(CueMatching):
        def step(self, actions):
            step(marl.load_model(lambda: net, join_calls=join_calls), marl.context().env_index)
            return super().step(actions)

    net, sizes, faults = Net(function), [], []
    vars(net).update(declared)
    with batch_of(Scene, ENVS, threaded=True) as envs:
        envs.on_fault = faults.append
        envs.reset(np.arange(ENVS), range(ENVS))
        for _ in range(steps):
            envs.step(np.zeros((ENVS, 3, 1), int))
            sizes.append(net.sizes)
            net.sizes = []
    return sizes, faults


@pytest.mark.parametrize("calls", [1, 3])
def test_calls_are_joined_and_each_env_gets_its_own_rows(calls):
    def step(model, env):
        time.sleep(0.003 * env)
        for call in range(calls):
            rows = np.full((env + 1, 2), 10.0 * env + call)
            np.testing.assert_equal(model(rows), 2 * rows)

    sizes, faults = play(step)
    assert not faults and sizes[2:] == [[21] * calls] * 4


def test_no_one_waits_for_an_env_that_does_not_use_the_model():
    answered = threading.Barrier(ENVS, timeout=10)
    steps = [0] * ENVS

    def step(model, env):
        steps[env] += 1
        if env < 2:
            model(np.ones((1, 2)))
        if steps[env] > 1:  # once habits are known, the others stay in their steps until the model has run
            answered.wait()

    sizes, faults = play(step)
    assert not faults and sizes[1:] == [[2]] * 5


def test_one_envs_rare_frame_never_changes_the_others_answers():
    steps, answers = [0] * ENVS, []

    def step(model, env):
        steps[env] += 1
        is_bright = env == 0 and steps[env] == 5
        answer = model(np.full((1, 2), 255.0 if is_bright else 0.5))
        answers.append(answer.max() / (1 if is_bright else 0.5))

    sizes, faults = play(step, function=lambda rows: rows / 255 if rows.max() > 1 else rows, join_calls=None)
    assert not faults and answers == [1] * 6 * ENVS and sizes == [[1] * ENVS] * 6


@pytest.mark.parametrize(
    ("declared", "asked", "batches"), [(True, None, [ENVS]), (True, False, [1] * ENVS), (False, True, [ENVS])]
)
def test_a_module_may_declare_its_rows_and_the_caller_has_the_last_word(declared, asked, batches):
    sizes, _ = play(lambda model, env: model(np.ones((1, 2))), 2, join_calls=asked, independent_rows=declared)
    assert sizes[-1] == batches


def test_outputs_without_a_row_for_each_input_are_not_divided(caplog):
    def step(model, env):
        assert model(np.full((2, 2), env)).tolist() == [2 * env] * 2

    sizes, faults = play(step, function=lambda rows: rows.sum(0))
    assert not faults and sizes[-1] == [2] * ENVS and caplog.text.count("runs alone") == 1


def test_one_bad_call_fails_alone():
    _, faults = play(lambda model, env: model(np.full((1, 2), env - 1.0)), steps=2)
    assert [(fault.envs, str(fault.error)) for fault in faults] == [([0], "a negative row")] * 2


@pytest.mark.parametrize("locked", [True, False])
def test_an_envs_own_lock_or_a_late_env_costs_only_short_waits(monkeypatch, locked):
    monkeypatch.setattr(batcher, "LONGEST_WAIT_S", 0.5)
    lock, early = threading.Lock() if locked else nullcontext(), threading.Semaphore(0)

    def step(model, env):
        assert locked or env or all(early.acquire(timeout=10) for _ in range(ENVS - 1))
        with lock:
            model(np.ones((1, 2)))
        if env:
            early.release()

    start = time.monotonic()
    _, faults = play(step, steps=9 if locked else 2)
    assert not faults and time.monotonic() - start < 12  # waiting at every call would take 22 s
