"""An env's fault costs its episode, in the process that samples. The simulators are real processes."""

import ctypes
import gc
import os
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from fakes import notes
from harness import built, config_for, events, survivors, troubled
from troubles import Troubled, first_time

import marl
from marl.envs.games import CueMatching
from marl.errors import ConfigError, EnvError, MarlError, SimulatorError
from marl.processes import reaper_client, watchdog
from marl.runs import event_log

BOTH_WAYS = pytest.mark.parametrize("stepping", ["serial", "threads"])
FREEZE = "os.kill(self.simulator.pid, 19); self.client.request('step')"


def sample(trained, steps=40):
    (rollout,) = trained.env_runner_group.foreach_env_runner(lambda runner: runner.collect(steps)[0])
    return rollout


def check_stream(rollout, column=-1, unit=0.1):
    """Each step is followed by its own next observation, and only an episode's 10th is terminal."""
    stream = rollout.streams["default_policy"]
    assert all(np.isfinite(array).all() for array in stream.values())
    time = np.round(stream["obs"][:, 0, column] / unit)
    acted, terminated = stream["acted"][:, 0], stream["terminated"][:, 0]
    assert acted.sum() == rollout.steps > 0 and (terminated == (acted & (time == 9))).all()
    going_on = np.flatnonzero(acted & ~terminated)
    assert (time[going_on + 1] == time[going_on] + 1).all() and not stream["fresh"][going_on + 1].any()
    assert {len(episode) for episode in rollout.episodes} == {10}


@BOTH_WAYS
@pytest.mark.parametrize(
    ("when", "statement", "cause"),
    [
        ("step == 4", "os.kill(self.simulator.pid, 9)", "killed by signal 9"),
        ("step == 5", "1 / 0", "ZeroDivisionError"),
        ("step == 5", "raise SystemExit(3)", "sys.exit(3)"),
        ("step == 5", FREEZE, "Step took more than step_timeout_s=1"),
        ("reset == 2", "time.sleep(8)", "Reset took more than step_timeout_s=1"),
    ],
    ids=["crash", "exception", "exit", "frozen simulator", "hang in the second reset"],
)
def test_that_env_alone_restarts(stepping, when, statement, cause, caplog):
    with troubled([f"env == 1 and {when}", statement], env_stepping=stepping) as trained:
        check_stream(sample(trained))
        while (rollout := sample(trained)).steps < 120:  # on a thread, it restarts while the others go on
            check_stream(rollout)
        assert trained.train()["events"] == {"env_restart": 1}
        assert not survivors([each["child"] for each in notes(".", "simulator")], patience_s=0)[3:]
    (event,) = events()
    assert cause in event["message"] and (event["runner"], event["env"]) == (0, 1)
    assert [record.message for record in caplog.records if record.name == "marl"] == [event["message"]]
    assert sorted(env["env_index"] for env in notes(".", "env")) == [0, 1, 1, 2]
    assert not survivors([each["child"] for each in notes(".", "simulator")], patience_s=0)


def test_an_exit_is_a_fault_even_with_no_timeouts():
    with troubled(["step == 5", "raise SystemExit(3)"], step_timeout_s=None, start_timeout_s=None) as trained:
        check_stream(sample(trained))
    assert "sys.exit(3)" in events("env_restart")[0]["message"]


def test_the_others_go_on_during_a_back_off():
    with troubled(["env == 1 and step == 2", "1 / 0"], env_config={"always": True}) as trained:
        rollout = sample(trained, 30)
    check_stream(rollout)
    assert len(rollout.episodes) == 8 and rollout.steps > 87 and 2 <= len(events("env_restart")) < 5


def test_slow_steps_are_no_failure():
    with troubled(["step", "time.sleep(0.5)"], env_config={"always": True}) as trained:
        assert sample(trained, 2).steps == 6
    assert not events()


def test_an_env_that_swallows_the_interrupt_is_still_restarted(monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE_S", 0.3)
    retrying = "while True:\n  try: time.sleep(60)\n  except Exception: pass"
    with troubled(["step == 5", retrying]) as trained:
        check_stream(sample(trained))
    assert len(events("env_restart")) == 1


def test_a_failure_that_returns_with_progress_between_never_ends_the_run():
    with troubled(["step == 15", "1 / 0"], env_config={"always": True}, max_restarts=1) as trained:
        check_stream(sample(trained, 60))
    assert len(events("env_restart")) >= 9 and Path("logs/faults.log").read_text().count("Traceback") == 1


def test_every_launch_fails():
    launches = []

    def create(config):
        launches.append(config.vector_index)
        marl.Simulator(["sh", "-c", "echo no Vulkan driver; exit 1", "{port}"])

    marl.register_env("doomed", create)
    with pytest.raises(SimulatorError, match=r"(?s)status 1.*no Vulkan driver.*env 0 of runner 0.*3 times"):
        config_for("ppo", "doomed").build_algo()
    assert launches == [0, 0, 0]


@BOTH_WAYS
def test_a_launch_that_fails_or_hangs_once_is_tried_again(stepping):
    def create(config):
        if config.vector_index == 1 and first_time("failure"):
            raise ConnectionError
        time.sleep(5 * (config.vector_index == 2 and first_time("hang")))
        return CueMatching()

    marl.register_env("flaky", create)
    settings = {"num_envs_per_env_runner": 3, "env_stepping": stepping, "start_timeout_s": 1}
    with built(config_for("ppo", "flaky", **settings)) as trained:
        assert sample(trained).steps == 120 and trained.event_log.counts == {"env_restart": 2}


@pytest.mark.parametrize(
    ("statement", "message", "key"),
    [
        ("results[0]['agent_1'][0] = np.nan", "observation of 'agent_1' holds a NaN", "obs"),
        ("results[1]['agent_2'] = np.inf", "reward of 'agent_2' holds a NaN or an infinity", "reward"),
        ("results[0]['agent_1'] = np.zeros(7)", "has 7 values", "observation"),
        ("del results[0]['agent_0']", "'agent_0' is alive, but has no observation", "observation.agent_1"),
        ("del results[1]['agent_0']", "'agent_0' acted and is alive, but has no reward", "reward.agent_1"),
        ("results[1]['agent_0'] = [1, 2]", "must be one number", "reward"),
        ("Path('blind').touch()", "output of Eyes holds a NaN", "input0"),
    ],
)
def test_a_bad_sample_is_quarantined(statement, message, key):
    with troubled(["env == 1 and step == 5", statement], env_config={"model": True}) as trained:
        rollout = sample(trained)
    check_stream(rollout)
    (event,) = events()
    assert event["kind"] == "quarantine" and message in event["message"] and rollout.steps == 119
    assert key in np.load(event["sample"]) and len(notes(".", "env")) == 3


def test_many_bad_samples_reach_no_weights_and_flood_nothing(caplog):
    nan = ["step % 25 == 3", "results[0]['agent_1'][0] = np.nan"]
    with troubled(nan, algorithm="qmix", env_config={"always": True}) as trained:
        assert trained.train()["events"]["quarantine"] > 30
        state = trained.get_state()["learner_group"]["learner"]
    for part in ("rl_module", "replay"):
        assert all(np.isfinite(array).all() for array in state[part]["default_policy"].values())
    assert len(list(Path("quarantine").iterdir())) == event_log.KEPT_SAMPLES
    assert caplog.text.count("bad sample") == event_log.SHOWN


def test_nothing_but_bad_samples_ends_the_run():
    nan = ["step", "results[0]['agent_1'][0] = np.nan"]
    failing = pytest.raises(EnvError, match=r"(?s)no progress.*'agent_1' holds a NaN")
    with troubled(nan, env_config={"always": True}, max_restarts=1) as trained, failing:
        trained.train()


def test_a_huge_value_does_not_ruin_the_normalisers():
    huge = ["step == 5", "results[0]['agent_1'][0] = results[1]['agent_1'] = 3e38"]
    with troubled(huge, algorithm="vdn") as trained:
        trained.train()
        assert all(np.isfinite(array).all() for array in trained.get_weights()["default_policy"].values())


@pytest.mark.parametrize(
    ("env", "whole", "built_times", "steps"),
    [("CountingApart", False, 1, 59), ("Counting", False, 2, 60), ("CountingApart", True, 2, 60)],
)
def test_a_batched_env_restarts_one_env_if_it_can(env, whole, built_times, steps):
    config = config_for("ppo", f"troubles:{env}", env_config={"whole": whole}, num_envs_per_env_runner=3)
    with built(config) as trained:
        rollout = sample(trained, 20)
        assert trained.event_log.counts == {"env_restart": 1}
    check_stream(rollout, unit=1)
    assert len(notes(".", "env")) == built_times and rollout.steps == steps
    assert [each["index"] for each in notes(".", "restart")] == [1] * (built_times == 1)


def test_active_pose_restarts_a_killed_and_a_frozen_simulator_alone():
    config = config_for("mappo", "active-pose", num_envs_per_env_runner=3, step_timeout_s=3)
    with built(config) as trained:

        def pids():
            return [each["pid"] for each in trained.placement()["processes"][0]["simulators"]]

        sample(trained, 2)
        killed, frozen, spared = pids()
        os.kill(killed, 9)
        os.kill(frozen, 19)
        assert sample(trained, 5).steps == 13 and trained.event_log.counts == {"env_restart": 2}
        assert len(pids()) == 3 and spared in pids() and not survivors([killed, frozen], patience_s=0)


def test_an_evaluation_plays_a_cut_episode_again():
    fault = ["self.here.evaluation and step == 5", "1 / 0"]
    with troubled(fault, evaluation_interval=1, evaluation_duration=7) as trained:
        cut, whole = (trained.evaluate()["env_runners"] for _ in range(2))
    assert cut["num_episodes"] == 7 and cut["episode_return_mean"] == pytest.approx(
        whole["episode_return_mean"]
    )
    assert len(events("env_restart")) == 1


def test_an_update_that_is_not_finite_is_skipped_and_counted():
    config = config_for("ppo", num_envs_per_env_runner=8)
    poison = iter([1, torch.nan, torch.inf] + [1] * 21 + [torch.nan] * 500)

    class Poisoned(config.learner_class):
        def compute_loss_for_module(self, **keywords):
            return super().compute_loss_for_module(**keywords) * next(poison)

    with built(config.learners(learner_class=Poisoned)) as trained:
        result = trained.train()
        assert result["learners"]["default_policy"]["skipped_updates"] == 2
        assert result["events"] == {"update_skipped": 1}
        with pytest.raises(MarlError, match="not finite in 200 updates in a row"):
            [trained.train() for _ in range(10)]
        assert all(np.isfinite(array).all() for array in trained.get_weights()["default_policy"].values())


@BOTH_WAYS
def test_what_an_env_starts_by_itself_ends_with_it_and_nothing_else_does(stepping):
    threads, mine = threading.active_count(), [subprocess.Popen(["sleep", "60"])]
    with troubled(env_config={"strays": True}, num_envs_per_env_runner=2, env_stepping=stepping) as trained:
        mine.append(subprocess.Popen(["sleep", "60"]))
        trained.train()
    assert not survivors([pid for each in notes(".", "simulator") for pid in each["strays"]], patience_s=0)
    assert [process.poll() for process in mine] == [None, None]
    for process in mine:
        process.kill()
    time.sleep(0.3)
    assert threading.active_count() <= threads


def test_the_trainers_own_envs_are_built_again_above_the_memory_limit():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the leak could fit into what earlier tests have freed
    info = psutil.Process().memory_info()
    limit = (info.rss - info.shared) / 2**20 + 300
    # Looks are at most 5.5 s apart.
    leak = ["step == 3", "self.hoard = np.ones(500 * 2**17); self.cycle = self; time.sleep(7)"]
    with troubled(leak, runner_memory_limit_mb=limit, step_timeout_s=60) as trained:
        assert trained.train()["events"] == {"runner_recycled": 1}
    assert len(notes(".", "env")) == len(notes(".", "close")) == 6
    with pytest.raises(ConfigError, match="Raise the limit"), troubled(runner_memory_limit_mb=10):
        pass


def test_the_patience_of_start_up_ends_with_it(monkeypatch):
    patience = []
    monkeypatch.setattr(reaper_client, "heartbeat", lambda patience_s, *_: patience.append(patience_s))
    with watchdog.Watchdog(2, 900, Path("last-words")).starting_up():
        pass
    assert patience == [906, 8]


def test_tensors_that_need_grad_are_stored_as_plain_data():
    tensors = "for a in self.possible_agents: results[0][a] = torch.tensor(results[0][a], requires_grad=True)"
    info = "results[-1]['agent_0'].update(metrics={'score': torch.ones((), requires_grad=True)})"
    with troubled(["True", tensors], ["True", info], env_config={"always": True}) as trained:
        rollout = sample(trained)
    check_stream(rollout)
    assert {type(array) for array in rollout.streams["default_policy"].values()} == {np.ndarray}
    assert not events() and rollout.episodes[0].metrics == {"score": 1.0, "score_last": 1.0}


@pytest.mark.slow
def test_memory_levels_off_over_20000_one_step_episodes():
    settings = {"num_envs_per_env_runner": 8, "min_sample_timesteps_per_iteration": 10_000}
    settings |= {"env_config": {"steps": 1}, "replay_capacity": 5000, "training_intensity": 1}
    with built(config_for("qmix", **settings)) as trained:
        trained.train()
        before = psutil.Process().memory_info().rss
        *_, result = (trained.train() for _ in range(2))
        grown = psutil.Process().memory_info().rss - before
    assert result["env_runners"]["num_episodes_lifetime"] > 30_000 and grown < 8 * 2**20


def test_a_restarted_env_keeps_the_runs_model_whatever_became_of_its_file():
    def create(config):
        models.append(marl.load_model(lambda: torch.nn.Linear(1, 1), "weights.pth"))
        return Troubled([["step == 5", "os.remove('weights.pth'); 1 / 0"]])

    models = []
    torch.save(torch.nn.Linear(1, 1).state_dict(), "weights.pth")
    marl.register_env("seeing", create)
    with built(config_for("ppo", "seeing")) as trained:
        sample(trained)
    assert len(models) == 2 and models[0] is models[1]
