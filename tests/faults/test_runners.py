"""Runners, learners and model servers are killed, frozen and filled, as real Ray actors."""

import os
import signal
import sys
import time
from functools import partial

import harness
import numpy as np
import pytest
import torch
from fakes import notes
from harness import events, survivors, until
from troubles import first_time

import marl
from marl.errors import EnvError, WeightsError

troubled = partial(harness.troubled, rllib=False)
TWO = {
    "num_env_runners": 2,
    "num_envs_per_env_runner": 2,
    "num_cpus_per_env_runner": 0.5,
    "step_timeout_s": 2,
}


def pids(trained, role="runner"):
    return [each["pid"] for each in trained.placement()["processes"] if each["role"] == role]


def children(runner=None):
    found = [each for each in notes(".", "simulator") if runner in (None, each["pid"])]
    return [pid for each in found for pid in (each["child"], *each["strays"])]


def test_a_runner_that_is_killed_frozen_or_stuck_is_replaced_and_leaves_nothing():
    stuck = ["runner == 2 and Path('stuck').exists()", "swallow_everything()"]
    native = [
        "runner == 2 and Path('native').exists()",
        "import ctypes; ctypes.PyDLL(None).system(b'sleep 99')",
    ]
    with troubled(stuck, native, env_config={"strays": True}, **TWO) as trained:
        trained.train()
        first, second = pids(trained)
        slow_to_load = trained.runners.each(lambda _: {"torch._inductor", "ray.rllib"} & set(sys.modules))
        assert slow_to_load == [set(), set()]
        os.kill(first, signal.SIGKILL)
        result = trained.train()["env_runners"]
        assert (result["num_env_steps_sampled"], result["weights_lag"]) == (
            1536,
            0,
        )  # 512, then a whole batch
        assert len(children(first)) == 8 and not survivors(children(first), patience_s=30)
        until(lambda: len(pids(trained)) == 2)
        assert pids(trained)[1] == second and survivors(children(second), 0) == children(second)

        os.kill(pids(trained)[0], signal.SIGSTOP)
        open("stuck", "w").close()
        start = time.monotonic()
        trained.train()
        frozen_and_stuck = sorted(events()[1:], key=lambda event: event["runner"])
        assert all(event["time"] - time.time() + time.monotonic() - start < 20 for event in frozen_and_stuck)
        assert "was frozen" in frozen_and_stuck[0]["message"]
        assert (
            "was stuck at" in frozen_and_stuck[1]["message"]
            and "troubles.py" in frozen_and_stuck[1]["message"]
        )

        until(lambda: len(pids(trained)) == 2)  # on a busy machine, a call does not wait for a late one
        open("native", "w").close()
        trained.train()
        assert [event["runner"] for event in events()[3:]] == [2]  # it held the GIL, so the reaper ended it

        until(lambda: len(pids(trained)) == 2)
        acting = trained.runners.each(lambda runner: runner.module.get_state())
        np.testing.assert_equal(acting, [trained.learners.acting_weights()] * 2)
        assert trained.train()["env_runners"]["weights_lag"] == 0
    assert len({env["seed"] for env in notes(".", "env")}) == len(notes(".", "env")) == 12
    assert not survivors(children())


@pytest.mark.slow
def test_a_runner_that_always_dies_ends_the_run():
    settings = {"num_env_runners": 1, "max_restarts": 1, "env_config": {"always": True}}
    failing = pytest.raises(EnvError, match=r"Runner 1 was lost again and again.*process died")
    with troubled(["step == 3", "os.kill(os.getpid(), 9)"], **settings) as trained, failing:
        trained.train()
    assert not survivors(children())


@pytest.mark.slow
def test_a_runner_that_leaks_is_recycled_with_its_envs_closed():
    leak = ["step == 3", "HOARD.append(np.ones(900 * 2**17)); time.sleep(7)"]
    with troubled(leak, num_env_runners=1, runner_memory_limit_mb=1100, step_timeout_s=60) as trained:
        (before,) = pids(trained)
        assert trained.train()["events"] == {"runner_recycled": 1}
        assert pids(trained) != [before] and len(notes(".", "close")) == 3
    assert "runner_memory_limit_mb=1100" in events()[0]["message"]


@pytest.mark.slow
def test_a_model_server_batches_comes_back_and_takes_new_weights():
    shared = {"perception_sharing": "gpu", "num_gpus_per_env_runner": 0.5, "simulated_gpus": 1}
    settings = TWO | shared | {"env_config": {"model": True}, "train_batch_size_per_learner": 200}

    def seen():
        return trained.runners.each(lambda runner: runner.env.workers[0].env.eyes(np.ones((1, 5)))[0, 0])

    with troubled(**settings, min_sample_timesteps_per_iteration=0) as trained:
        trained.train()
        *runners, server = trained.placement()["processes"][1:]
        assert (server["role"], server["gpu_share"], server["cuda_visible_devices"]) == (
            "model server",
            1,
            "0",
        )
        assert [each["pid"] for each in notes(".", "model")] == [server["pid"]]
        assert [len(each["models"]) for each in (*runners, server)] == [0, 0, 1] and server["calls"] > 200

        torch.save({"weight": torch.eye(4)}, "wrong.pth")
        with pytest.raises(WeightsError, match=r"shape \[4, 4\], not \[5, 5\]"):
            trained.vision.push("wrong.pth")
        assert seen() == [1, 1]
        torch.save({"weight": 2 * torch.eye(5)}, "new.pth")
        assert trained.vision.push("new.pth") == "Eyes" and seen() == [2, 2]

        open("kill", "w").close()  # in the middle of a call
        assert trained.train()["env_runners"]["num_env_steps_sampled"] == 200
        os.kill(*pids(trained, "model server"), signal.SIGSTOP)
        result = trained.train()
        assert result["events"] == {"perception_pushed": 1, "model_server_restart": 2} and seen() == [2, 2]
        assert "was frozen" in events()[-1]["message"]
        (last,) = pids(trained, "model server")
        saved = trained.save_to_path("saved")
    assert not survivors([last])
    with troubled(env_config={"model": True}) as trained:
        assert seen() == [1]
        trained.restore_from_path(saved)
        assert seen() == [2]
    assert marl.load_policy(saved)


@pytest.mark.slow
def test_lost_learners_come_back_with_their_state():
    def state():
        return trained.get_state()["learner_group"]["learner"]

    with troubled(algorithm="vdn", num_learners=2, training_intensity=4, step_timeout_s=60) as trained:
        trained.train()
        before = state()
        os.kill(pids(trained, "learner")[0], signal.SIGKILL)
        np.testing.assert_equal(until(state), before)
        assert trained.train()["events"] == {"learner_restart": 1}
        trained.set_state(trained.get_state())  # as after a resume
        for pid in pids(trained, "learner"):
            os.kill(pid, signal.SIGKILL)
        result = trained.train()
        assert result["learners"]["default_policy"]["replay_rows"] < 1200
        assert "a survivor's state" in events()[0]["message"] and "no replay" in events()[1]["message"]
        assert trained.evaluate()["env_runners"]["episode_return_mean"] > 5  # random play earns 2.5


@pytest.mark.slow
def test_a_spoiled_process_and_a_hung_callback_get_the_runner_replaced():
    def callback(**_):
        time.sleep(99 * (os.path.exists("hang") and first_time("callback")))

    spoil = ["step == 1500 and first_time('spoil')", "HOARD.append(1)"]
    settings = {"num_env_runners": 1, "num_envs_per_env_runner": 1, "max_restarts": 1}
    with troubled(
        spoil,
        ["step and HOARD", "1 / 0"],
        env_config={"always": True},
        rllib=True,
        callbacks_on_sample_end=callback,
        **settings,
    ) as trained:
        trained.train()
        assert trained.train()["events"] == {"env_restart": 1, "runner_restart": 1}
        open("hang", "w").close()
        trained.train()
    assert "On_sample_end took more than" in events()[-1]["message"]


@pytest.mark.slow
def test_async_training_goes_on_while_a_runner_is_frozen_and_takes_its_replacement():
    settings = TWO | {"sampling": "async", "step_timeout_s": 15, "min_sample_timesteps_per_iteration": 256}
    with troubled(algorithm="dqn", training_intensity=1, **settings) as trained:
        trained.train()
        frozen, spared = pids(trained)
        os.kill(frozen, signal.SIGSTOP)
        lags = [trained.train()["env_runners"]["weights_lag"] for _ in range(4)]
        assert not events() and max(lags) <= 4
        os.kill(frozen, signal.SIGKILL)
        while not events() or len(trained.runners.up) < 2:
            trained.train()
        trained.restore_from_path(trained.save_to_path("saved"))
        assert trained.train()["env_runners"]["num_env_steps_sampled"] >= 256
        assert [event["kind"] for event in events()] == ["runner_restart"] and pids(trained)[1] == spared
    assert not survivors(children())
