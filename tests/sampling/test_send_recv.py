"""A pool's `send` and `recv`, the buffer that takes their steps in any order, and a step's path."""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from harness import batch_of, built, config_for, until
from troubles import Counting, CountingApart

import marl
from marl.devices.context import Context
from marl.envs.games import CueMatching
from marl.envs.specs.options import EnvOptions
from marl.envs.vector.launch import open_envs
from marl.envs.vector.supervisor import Supervisor
from marl.envs.vector.worker import WorkerOptions
from marl.sampling.rollout import Rollout
from marl.sampling.rollout_buffer import RolloutBuffer, stitched


def received(envs, count):
    """The envs of the next `count` steps that a pool receives."""
    found = []
    while len(found) < count:
        _, step = envs.recv("first")
        found += step.envs.tolist() if step else []
    return sorted(found)


@pytest.fixture
def held():
    """Three envs on threads, in their first step. That of env 1 lasts until the event is set."""
    release = threading.Event()

    class Held(CueMatching):
        def step(self, actions):
            if marl.context().env_index == 1:
                release.wait(60)
            return super().step(actions)

    with batch_of(Held, 3, threaded=True) as envs:
        envs.reset(envs.all_envs, [0, 1, 2])
        envs.send(envs.all_envs, np.zeros((3, 3, 1), int))
        yield envs, release
        release.set()


def test_the_others_step_on_while_one_env_is_in_its_step(held):
    envs, release = held
    for _ in range(3):
        assert received(envs, 2) == envs.ready().tolist() == [0, 2]
        envs.send(envs.ready(), np.zeros((2, 3, 1), int))
    release.set()
    assert envs.recv("all")[1].envs.tolist() == [0, 1, 2] and envs.lengths.tolist() == [4, 1, 4]


def test_a_dropped_step_is_not_waited_for_and_never_returned(held):
    envs, release = held
    received(envs, 2)
    envs.drop_episodes()
    envs.send_resets(envs.resettable([]), [3, 4])
    starts, step = envs.recv("all")
    assert starts.envs.tolist() == [0, 2] and step is None and not len(envs.resettable([]))
    release.set()
    envs.settle()
    assert envs.recv("all") == (None, None) and envs.resettable([]).tolist() == [1]


@pytest.mark.parametrize(("kind", "lost"), [(Counting, [2, 3]), (CountingApart, [3])])
def test_a_fault_in_one_shard_costs_the_other_shards_nothing(kind, lost):
    def create(here):
        env = kind()
        if here.env_index != 2:  # only the second shard reaches the step at which its env 1 fails
            env._time = np.full(env.num_envs, np.nan)
            env.reset = lambda indices, seeds: marl.envs.Observation(np.zeros((len(indices), 1, 1)))
        return env

    contexts = [Context(env_index=index, num_envs=5) for index in range(5)]
    with open_envs(WorkerOptions(create, threaded=True), contexts, EnvOptions(), shard_size=2) as envs:
        supervisor, actions = Supervisor(envs, max_restarts=1), np.zeros((5, 1, 1), int)
        envs.reset(envs.all_envs, [0] * 5)
        stepped = [envs.step(actions).envs.tolist() for _ in range(5)]
        assert stepped[3] == [0, 1, 2, 3, 4] and stepped[4] == sorted({0, 1, 2, 3, 4} - {*lost})
        assert envs.ready().tolist() == [0, 1, 4]
        until(lambda: supervisor.resettable().tolist() == lost)


def test_steps_taken_in_pieces_are_stitched_into_the_rows_of_one_rollout():
    def rows(take_every, at_most):
        random, buffer, parts = np.random.default_rng(0), RolloutBuffer(3, seed=7), []
        clock = np.array([0, 1000, 2000])  # each env's observation, which is never the same twice

        def take(steps):
            if taken := buffer.take({"obs": clock}, steps, up_to_version=-1):
                assert 0 < taken["acted"].sum() <= steps
                parts.append(Rollout({"team": taken}, [], 0))

        for step in range(1, 61):
            envs = np.unique(random.integers(3, size=3))
            ends = random.integers(8, size=len(envs))
            results = {"terminated": ends == 0, "truncated": ends == 1}
            results |= dict.fromkeys(["reward", "team_rewards"], np.ones(len(envs)))
            buffer.append(envs, np.zeros(len(envs), int), {"obs": clock[envs], **results})
            clock[envs] += 1
            buffer.close(envs[ends == 1], {"obs": clock[envs[ends == 1]]})
            clock[envs[ends <= 1]] += 10  # a reset
            if step % take_every == 0:
                take(at_most)
        take(1000)
        stream = stitched(parts).streams["team"]
        going_on = np.flatnonzero(stream["acted"] & ~stream["terminated"])
        assert (stream["obs"][going_on + 1] == stream["obs"][going_on] + 1).all()
        assert not stream["fresh"][going_on + 1].any() and (stream["reward"] == stream["acted"]).all()
        return sorted(stream["obs"][stream["acted"]].tolist())

    whole = rows(1000, 0)
    assert len(whole) > 100 and whole == rows(3, 4) == rows(5, 100) == rows(1, 1)


def test_steps_of_old_weights_are_taken_beyond_those_asked_for():
    buffer, nothing = RolloutBuffer(2, seed=0), np.zeros(1, bool)
    results = dict.fromkeys(["terminated", "truncated", "reward", "team_rewards"], nothing)
    for time, (env, version) in enumerate([(0, 5), (0, 5), (1, 3), (0, 6), (1, 6)]):
        buffer.append(np.array([env]), np.array([version]), {"obs": np.array([time]), **results})
    rows = buffer.take({"obs": np.array([8, 9])}, 1, up_to_version=3)
    assert rows["obs"].tolist() == [0, 1, 2, 4] and rows["acted"].tolist() == [True, False, True, False]
    assert buffer.steps.tolist() == [2, 1] and buffer.oldest_version() == 5


def test_an_env_step_crosses_at_most_18_source_files():
    """From one step of an env to its next, with the policy's files and the env's own."""
    package, files, steps = str(Path(marl.__file__).parent), set(), 0

    def trace(frame, event, _):
        nonlocal steps
        steps += event == "call" and frame.f_code is CueMatching.step.__code__
        if 2 <= steps < 5 and frame.f_code.co_filename.startswith(package):
            files.add(frame.f_code.co_filename.removeprefix(package))

    with built(config_for("ppo")) as trained:
        sys.setprofile(trace)
        try:
            trained.env_runner.sample(num_timesteps=6)
        finally:
            sys.setprofile(None)
    assert "/sampling/sampler.py" in files and len(files) <= 18, sorted(files)
