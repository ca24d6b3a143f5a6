"""`sampling: async`, and shards."""

import os
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import paced
import pytest
from harness import built, config_for, events, learn, lines, marl_here, survivors, until
from ray.rllib.callbacks.callbacks import RLlibCallback

from marl.algorithms.on_policy import OnPolicyLearner
from marl.errors import ConfigError, EnvError
from marl.sampling.acting import TeamActor
from marl.sampling.rollout_buffer import stitched
from marl.sampling.stream import Request

SMALL = {"train_batch_size_per_learner": 64, "min_sample_timesteps_per_iteration": 0, "num_epochs": 1}


def at_own_pace(envs=4, env="paced:Paced", env_config=None, **settings):
    paced.STEPS.clear()
    config = config_for("ppo", env, sampling="async", num_envs_per_env_runner=envs, **SMALL | settings)
    config._log_dir = os.getcwd()
    return built(config.environment(env_config=env_config or {}))


@pytest.mark.parametrize("algorithm", ["qmix", "mappo", pytest.param("masac", marks=pytest.mark.slow)])
def test_each_family_learns(algorithm):
    with built(config_for(algorithm, sampling="async", num_envs_per_env_runner=4)) as trained:
        learn(trained, 9.5, steps=5000 if algorithm == "mappo" else 2000)


@pytest.mark.parametrize(
    "settings",
    [
        {"env_stepping": "serial"},
        {"local": True, "num_env_runners": 2},
        {"env": "troubles:CountingApart", "env_shard_size": 2},
    ],
    ids=["in turn", "local runners", "shards with a fault"],
)
def test_every_layout_of_envs_fills_whole_batches(settings):
    with at_own_pace(**settings) as trained:
        results = [trained.train()["env_runners"] for _ in range(4)]
    assert all(64 <= each["num_env_steps_sampled"] <= 128 for each in results)
    assert results[-1]["episode_len_mean"] == 10 and max(each["weights_lag"] for each in results) <= 4


def test_a_slow_env_holds_no_one_up_and_is_still_learned_from():
    with at_own_pace(env_config={"seconds": [0.1, 0.005]}, max_weights_lag=2) as trained:
        results = [trained.train() for _ in range(8)]
    assert paced.STEPS[0] > 1 and min(paced.STEPS[env] for env in (1, 2, 3)) > 3 * paced.STEPS[0]
    assert 1 <= max(each["env_runners"]["weights_lag"] for each in results) <= 2
    assert not any(each["env_runners"]["num_env_steps_dropped"] for each in results)
    assert results[-1]["learners"]["default_policy"]["reuse"] == 1


def test_a_fast_env_fills_at_most_twice_its_share_of_a_batch():
    with at_own_pace(8, env_config={"seconds": [0, 0.05]}) as trained:
        for _ in range(5):
            trained.train()
        assert paced.STEPS[1] < paced.STEPS[0] <= (5 + 1) * 2 * 8


def test_envs_go_on_between_iterations_but_no_more_than_two_batches_ahead():
    with at_own_pace() as trained:
        trained.train()
        until(lambda: paced.STEPS.total() >= 128)
        time.sleep(0.3)
        assert paced.STEPS.total() == 128


@pytest.mark.parametrize("envs", [2, 4])
def test_training_goes_on_past_a_hung_env_whose_stale_steps_are_dropped(envs):
    with at_own_pace(envs, env_config={"fault": "wait_for_release"}) as trained:
        results = [trained.train()["env_runners"] for _ in range(10)]
        assert paced.STEPS[0] == 3 and trained.env_steps > 500
        Path("release").touch()
        while paced.STEPS[0] < 100:
            results.append(trained.train()["env_runners"])
    assert 1 <= sum(each["num_env_steps_dropped"] for each in results) <= 3
    assert max(each["weights_lag"] for each in results) <= 4


def test_a_run_stops_beside_an_env_that_hangs(monkeypatch):
    monkeypatch.setattr("marl.sampling.stream.CLOSE_WAIT_S", 0.5)
    with at_own_pace(2, env_config={"fault": "hang_in_c"}, env_stepping="processes") as trained:
        trained.train()
    assert not survivors([pid for (pid,) in lines("pids.jsonl")], patience_s=0) and not events()
    assert until(lambda: "marl-stream" not in {each.name for each in threading.enumerate()})


@pytest.mark.parametrize(
    ("fault", "stepping"),
    [("wait_for_release", "threads"), ("hang_in_c", "processes"), ("segfault", "processes")],
)
def test_an_env_that_hangs_or_crashes_is_restarted_alone(fault, stepping):
    with at_own_pace(2, env_config={"fault": fault}, env_stepping=stepping, step_timeout_s=2) as trained:
        while len(lines("pids.jsonl")) < 3:
            trained.train()
        Path("release").touch()
        worker = trained.env_runner.env.workers[0]
        while not (worker.env and worker.env.taken > 50):
            trained.train()
    assert [(each["kind"], each["env"]) for each in events()] == [("env_restart", 0)]


def test_a_fault_restarts_one_env_or_ends_the_run():
    with at_own_pace(env_config={"fault": "lose_it"}) as trained:
        while paced.STEPS[0] < 20:
            trained.train()
    assert [(each["kind"], each["env"]) for each in events()] == [("env_restart", 0)]
    Path("happened").unlink()
    with (
        at_own_pace(env_config={"fault": "lose_it"}, max_restarts=0) as trained,
        pytest.raises(EnvError, match="lost it"),
    ):
        for _ in range(20):
            trained.train()


def test_slow_resets_do_not_shrink_a_batch(monkeypatch):
    monkeypatch.setattr("marl.envs.vector.pool.LEAST_OVERDUE_S", 0.05)
    with at_own_pace(1, env_config={"reset_s": 0.3}, train_batch_size_per_learner=30) as trained:
        assert trained.train()["env_runners"]["num_env_steps_sampled"] >= 30


def test_an_episodes_last_steps_do_not_grow_stale_behind_a_slow_reset(monkeypatch):
    monkeypatch.setattr("marl.envs.vector.pool.LEAST_OVERDUE_S", 0.2)
    with at_own_pace(env_config={"seconds": [0.002], "reset_s": 0.7}) as trained:
        while paced.STEPS[0] < 25:
            assert not trained.train()["env_runners"]["num_env_steps_dropped"]


def test_training_goes_on_after_interrupts_in_the_learner():
    with at_own_pace() as trained:
        for _ in range(3):
            interrupted = mock.patch.object(OnPolicyLearner, "learn", side_effect=KeyboardInterrupt)
            with interrupted, pytest.raises(KeyboardInterrupt):
                trained.train()
        assert trained.train()["env_runners"]["weights_version"] == 1


def test_what_training_logs_during_an_evaluation_stays_out_of_its_results():
    class Counts(RLlibCallback):
        def on_episode_end(self, *, env, metrics_logger, **_):
            metrics_logger.log_value("scored" if env.here.evaluation else "trained", 1, reduce="sum")

    with at_own_pace(env_config={"seconds": [0.002]}, evaluation_interval=1, callbacks=Counts) as trained:
        result = [trained.train() for _ in range(3)][-1]
    scored = result["evaluation"]["env_runners"]
    assert scored["scored"] == 10 and "trained" not in scored
    assert result["env_runners"]["trained"] > 0 and not result["env_runners"].get("scored")


def test_stitched_fragments_are_the_rows_of_one_long_rollout():
    def rows(lengths):
        with built(config_for("ppo", num_envs_per_env_runner=3, max_episode_steps=7)) as trained:
            parts = [trained.env_runner.sample(num_timesteps=3 * each, explore=False)[0] for each in lengths]
        stream = stitched(parts).streams["default_policy"]
        return {name: column for name, column in stream.items() if name != "seam"}

    np.testing.assert_equal(rows([2, 3, 1, 6]), rows([12]))


def test_the_policy_serves_whoever_is_ready_in_one_batch_and_each_env_keeps_its_own_rows():
    with (
        mock.patch.object(TeamActor, "act", autospec=True, side_effect=TeamActor.act) as act,
        at_own_pace(env_config={"seconds": [0.02, 0]}, recurrent=True, max_episode_steps=7) as trained,
    ):
        request = Request(100, 60, -1, np.full(4, 30))
        stream = trained.env_runner.deliver(request).rollout.streams["default_policy"]
    sizes = {len(call.args[2]) for call in act.call_args_list}
    assert max(sizes) > 1 and min(sizes) < 4 and stream["acted"].sum() == 100
    time, acted = np.round(stream["obs"][:, 0, -1] * 10), np.flatnonzero(stream["acted"])
    assert (time[acted + 1] == time[acted] + 1).all() and time.max() == 7
    assert (stream["memory"].any((1, 2)) == (time > 0)).all()
    cues = stream["obs"][acted, :, :4].argmax(-1)
    np.testing.assert_allclose(stream["reward"][acted, 0], (stream["action"][acted, :, 0] == cues).mean(1))


@pytest.mark.parametrize("sampling", ["lockstep", "async"])
def test_a_batched_env_is_built_in_shards(sampling):
    with built(
        config_for("ppo", "paced:Frames", num_envs_per_env_runner=5, env_shard_size=2, sampling=sampling)
    ) as trained:
        (rollout,) = trained.env_runner.sample(num_timesteps=20)
        assert trained.placement()["processes"][0]["envs"] == 5
        assert len(trained.env_runner.play(range(7), "still")) == 7
    stream = rollout.streams["default_policy"]
    assert np.bincount(stream["pixels"][stream["acted"]][:, 0]).tolist() == [4] * 5


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sampling": "async", "max_weights_lag": 0}, "cannot be 0"),
        ({"max_weights_lag": 2}, "needs sampling=async"),
        ({"env_shard_size": 1}, "divides a BatchedEnv"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        config_for("ppo", **settings).build_algo()


def test_a_run_resumes_from_either_mode_in_the_other():
    first = ["algorithm=dqn", "sampling=async", "final_evaluation_episodes=5", "training_intensity=1"]
    marl_here(
        "train", "cue-matching", *first, "num_envs_per_env_runner=4", "stop.env_steps=1000", "--out", "run"
    )
    marl_here("resume", "run", "sampling=lockstep", "max_weights_lag=1", "stop.env_steps=2000")
    marl_here("resume", "run", "sampling=async", "stop.env_steps=3500")
    rows = lines("run/metrics.jsonl")
    assert rows[0]["dropped_steps"] == 0 and "dropped_steps" not in rows[1]
    assert rows[-1]["learners"]["default_policy"]["replay_rows"] > rows[-1]["env_steps"] >= 3500
    assert np.all(np.diff([row["env_steps"] for row in rows]) > 0) and Path("run/evaluation.json").exists()
