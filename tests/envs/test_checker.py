import time
from pathlib import Path

import numpy as np
import pytest
from fakes import Scripted
from gymnasium import spaces
from harness import batch_of, marl_here
from pettingzoo.test import parallel_api_test, parallel_seed_test

from marl.envs import checker, parallel_env
from marl.envs.active_pose import ActivePose
from marl.envs.games import CueMatching, TwoStep
from marl.errors import EnvError


def warnings_for(make, threaded=False):
    with batch_of(make, 2, threaded=threaded) as batch:
        return "\n".join(checker.examine(batch, False, "threads" if threaded else "serial").warnings)


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(checker, "STEPS", 100)


class Slow(CueMatching):
    def step(self, actions):
        time.sleep(0.01)
        return super().step(actions)


class Unseeded(CueMatching):
    def reset(self, seed=None, options=None):
        return super().reset()


def one_step(seen, *rest, **options):
    return lambda: Scripted(
        [{"a": (seen,)}, {"a": (seen, *(rest or (1, True)))}], **{"possible": "a"} | options
    )


def test_a_sound_env_draws_no_warning():
    assert warnings_for(TwoStep) == ""


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Slow, "env_stepping: threads"),
        (Unseeded, "same seed"),
        (CueMatching, "terminate at step 10"),
        (lambda: CueMatching(steps=999), "No episode ended in 50 steps"),
        (one_step([50]), "'a' holds 50, outside its space's bounds, -9 to 9"),
        (one_step([1]), "'a' never changed"),
        (one_step([1], possible="ab"), "'b' never acted"),
        (one_step([1], 0, True), "no reward"),
        (one_step(np.zeros((3, 2)), observed={"a": spaces.Box(0, 1, (2, 3))}), "has shape (3, 2)"),
        (one_step(np.zeros((8, 8, 3)), observed={"a": spaces.Box(0, 1, (8, 8, 3))}), "make it uint8"),
    ],
)
def test_what_would_spoil_training_is_named(make, expected):
    assert expected in warnings_for(make)


def test_threads_are_not_advised_twice():
    assert "env_stepping" not in warnings_for(Slow, threaded=True)


def test_a_nan_is_an_error():
    with pytest.raises(EnvError, match="reward of 'a' holds a NaN"):
        warnings_for(one_step([1], float("nan"), True))


def test_the_command_reports_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(checker, "STEPS", 3000)
    Path("three.yaml").write_text("algorithm: qmix\nenv: fakes:Duel\nnum_env_runners: 2\n")
    shown = marl_here("check", "three.yaml").stdout
    assert "3,000 steps" in shown and "cancel out" in shown and "qmix can train" in shown
    assert "Use ppo" in marl_here("check", "three.yaml", "env=fakes:Pointing", status=2).stderr
    broken = ["env=fakes:Faulty", "env_config.fault=results[0].clear()"]
    assert (
        "'agent_0' is alive, but has no observation"
        in marl_here("check", "three.yaml", *broken, status=1).stderr
    )
    assert not Path("runs").exists()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("make", [CueMatching, TwoStep, lambda: parallel_env(ActivePose, episode_steps=10)])
def test_our_envs_pass_pettingzoos_own_tests(make):
    env = make()
    try:
        parallel_api_test(env, num_cycles=30)
    finally:
        env.close()
    parallel_seed_test(make, num_cycles=30)


def test_an_env_may_have_none_for_its_metadata():
    class Bare(Scripted):
        metadata = None

    assert "never changed" in warnings_for(lambda: Bare([{"a": ([1],)}, {"a": ([1], 1, True)}], possible="a"))
