"""Nothing waits that need not, and every wait is accounted for."""

import os
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import threadpoolctl
import torch
from fakes import notes
from harness import built, config_for, events, learn, troubled, until

HOLD = "[time.sleep(0.01) for _ in iter(Path('release').exists, True)]"


def test_a_slow_reset_holds_up_no_other_env():
    with troubled(["env == 1 and reset == 2", HOLD], env_stepping="threads", step_timeout_s=60) as trained:
        runner = trained.env_runner_group.local_env_runner
        (rollout,) = runner.sample(num_timesteps=300)
        assert rollout.steps > 297 and runner.env.workers[1].env.steps == 10
        Path("release").touch()
        until(lambda: runner.sample(num_timesteps=30) and runner.env.workers[1].env.steps > 10)
    stream = rollout.streams["default_policy"]
    going_on = np.flatnonzero(stream["acted"] & ~stream["terminated"])
    np.testing.assert_allclose(np.diff(stream["obs"][:, 0, -1])[going_on], 0.1, atol=1e-5)
    assert not events()


@pytest.mark.slow
def test_a_runner_samples_during_learning_and_during_anothers_restart():
    faults = [["runner == 2 and step == 70", "Path('rebuilding').touch(); 1 / 0"]]
    settings = {"num_env_runners": 2, "num_envs_per_env_runner": 1, "num_cpus_per_env_runner": 0.5}
    config = config_for(
        "ppo", "troubles:SlowToStart", env_config={"faults": faults}, max_weights_lag=1, **settings
    )
    config.update_from_dict({"train_batch_size_per_learner": 64, "min_sample_timesteps_per_iteration": 0})
    samples = Path("samples").absolute()

    class Watchful(config.learner_class):
        def learn(self, name, stream):
            # The first runner ends its next fragment before this lets the learner go on.
            self.rounds = getattr(self, "rounds", 0) + 1
            until(lambda: samples.read_text().count("1") > self.rounds, patience_s=60)
            super().learn(name, stream)

    def count(env_runner, **_):
        with samples.open("a") as file:
            file.write(str(env_runner.worker_index))

    with built(config.learners(learner_class=Watchful).callbacks(on_sample_end=count)) as trained:
        results = [trained.train()["env_runners"] for _ in range(5)]
        assert [result["weights_lag"] for result in results] == [0, 1, 1, 1, 1]
        assert [result["num_env_steps_sampled"] for result in results] == [128, 37, 64, 64, 64]
        assert samples.read_text().count("2") == 3
        Path("release").touch()
        until(lambda: trained.train() and samples.read_text().count("2") > 3)
        assert (
            trained.event_log.counts == {"env_restart": 1}
            and len({each["pid"] for each in notes(".", "env")}) == 2
        )


@pytest.mark.parametrize("algorithm", ["mappo", "qmix"])
def test_with_a_lag_teams_learn_and_a_checkpoint_keeps_the_unlearned_round(algorithm):
    config = config_for(algorithm, num_envs_per_env_runner=8, max_weights_lag=1)
    with built(config) as trained:
        learn(trained, goal=9.5)  # random play earns 2.5
        saved, left = trained.save_to_path("saved"), trained.get_state()["unlearned"]
    with built(config.copy(copy_frozen=False).update_from_dict({"max_weights_lag": 0})) as trained:
        trained.restore_from_path(saved)
        np.testing.assert_equal(trained.get_state()["unlearned"], left)
        assert trained.train()["env_runners"]["weights_lag"] == 1
        assert trained.train()["env_runners"]["weights_lag"] == 0 and "unlearned" not in trained.get_state()


def test_the_time_split_puts_each_wait_where_it_belongs():
    slow_model = "self.eyes.module.register_forward_hook(lambda *_: time.sleep(0.04))"
    faults = ["reset == 1", slow_model], ["step", "time.sleep(0.02)"]
    sizes = {"train_batch_size_per_learner": 20, "min_sample_timesteps_per_iteration": 0, "num_epochs": 1}
    options = {
        "env_config": {"model": True, "always": True},
        "num_envs_per_env_runner": 1,
        "step_timeout_s": 60,
    }
    with troubled(
        *faults, **options, **sizes, callbacks_on_sample_end=lambda **_: time.sleep(0.1)
    ) as trained:
        trained.train()
        start = time.perf_counter()
        split = trained.train()["time_split"]
        wall = time.perf_counter() - start
    assert list(split) == ["simulator", "perception", "policy", "transfer", "learner", "idle"]
    assert split["simulator"] >= 0.4 and split["perception"] >= 0.8 and split["transfer"] >= 0.1
    assert min(split.values()) > 0 and 1.3 <= sum(split.values()) <= wall


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core gives one thread anyway")
def test_libraries_keep_to_the_share_of_cores_until_the_run_ends():
    def threads():
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return torch.get_num_threads(), cv2.getNumThreads(), max(pools)

    before = threads()
    with built(config_for("ppo")):
        assert threads() == (1, 1, 1)
    assert threads() == before
