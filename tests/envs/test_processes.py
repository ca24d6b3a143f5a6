"""`env_stepping: processes` and `env_python`."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fakes import notes
from harness import ROOT, built, config_for, events, learn, lines, marl_says, survivors, troubled
from ray.rllib.callbacks.callbacks import RLlibCallback

from marl.envs.hosting.process import EnvProcess
from marl.errors import ConfigError


def in_processes(env="paced:Paced", envs=2, **settings):
    config = config_for("ppo", env, env_stepping="processes", num_envs_per_env_runner=envs, **settings)
    config._log_dir = os.getcwd()
    return config


def sample(algorithm, steps):
    return algorithm.env_runner_group.foreach_env_runner("sample", kwargs={"num_timesteps": steps})[0][0]


@pytest.mark.parametrize("env", ["mpe2.simple_spread_v4:parallel_env", "paced:Frames"])
def test_processes_give_the_rows_that_one_process_gives(env):
    streams = []
    for stepping in ("serial", "processes"):
        with built(in_processes(env).update_from_dict({"env_stepping": stepping})) as trained:
            streams.append(sample(trained, 60).streams["default_policy"])
    np.testing.assert_equal(*streams)
    assert streams[0]["state"].any() and streams[0]["reward"].any()


def test_each_env_has_its_context_its_simulator_and_a_light_process():
    seen = {}

    class Asks(RLlibCallback):
        def on_episode_end(self, *, env, env_index, **_):
            env.unwrapped.seconds = 0.001
            seen[env.pid] = (env_index, env.here.env_index, env.here.evaluation, env.modules, env.seconds)

    config = in_processes(env_config={"simulator": True}, evaluation_interval=1, evaluation_duration=2)
    with built(config.callbacks(Asks)) as trained:
        sample(trained, 20)
        assert trained.evaluate()["env_runners"]["num_episodes"] == 2
        reported = {each["pid"] for each in trained.placement()["processes"][0]["simulators"]}
    assert sorted(seen.values()) == [(i, i, scored, [], 0.001) for i in (0, 1) for scored in (False, True)]
    assert os.getpid() not in seen and reported == {simulator for _, simulator in lines("pids.jsonl")}
    assert not survivors([*seen, *reported], patience_s=0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("segfault", "Segmentation fault"), ("hang_in_c", "step_timeout_s=2"), ("lose_it", "LostIt: lost it")],
)
def test_a_crash_or_a_hang_costs_one_env_and_is_traced(fault, cause):
    with built(in_processes(env_config={"fault": fault, "simulator": True}, step_timeout_s=2)) as trained:
        while len(lines("pids.jsonl")) < 3:
            sample(trained, 20)
        lost, spared, _ = lines("pids.jsonl")
        assert not survivors(lost) and survivors(spared, patience_s=0) == spared
    (event,) = events()
    assert event["env"] == 0 and cause in event["message"]
    assert f" in {fault}" in Path("logs/faults.log").read_text()


def test_envs_in_processes_share_their_runners_model():
    with troubled(
        env_config={"model": True}, env_stepping="processes", step_timeout_s=60, num_envs_per_env_runner=2
    ) as trained:
        assert sample(trained, 30).streams["default_policy"]["obs"].any()
        Path("blind").touch()
        sample(trained, 6)
        assert {"class": "Eyes", "device": "cpu"} in trained.placement()["processes"][0]["models"]
    assert [each["pid"] for each in notes(".", "model")] == [os.getpid()]
    assert "holds a NaN" in events("quarantine")[0]["message"]


def test_values_cross_as_they_are_and_objects_are_let_go():
    process = EnvProcess(sys.executable)
    try:
        large = np.arange(60_000, dtype=">i4").reshape(3, -1).T
        ragged = np.array([[1, 2], None], object)
        for value in (large, np.float32(2), np.zeros((0, 3)), np.array(True), {(1, "a"): [b"x"]}, ragged):
            np.testing.assert_equal(list(process.call("builtins:list", [value])), [value])
        assert type(process.call("pandas:Series", [1.5])) is np.ndarray
        held = process.call("argparse:Namespace", a=1)
        watch = process.call("weakref:ref", held)
        assert watch() is held and held.a == 1 and not hasattr(held, "b")
        del held
        assert watch() is None
    finally:
        process.close()


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (
            "env=paced:Clocked",
            "processes`, since the env allows one simulation per process: a second one changes",
        ),
        ("env=paced:Exclusive", "Segmentation fault"),
        ("env_config.seconds=[0.01]", "`env_stepping: threads`, since a step waits"),
        ("env_config={seconds: [0.002], reset_s: 0.2}", "Add `sampling: async`, since a reset takes"),
    ],
)
def test_the_check_says_which_stepping_an_env_needs(env, words, monkeypatch):
    monkeypatch.setattr("marl.envs.checker.SECONDS", 0.2)
    Path("scene.yaml").write_text("{algorithm: ppo, env: 'paced:Paced', num_envs_per_env_runner: 2}")
    assert words in marl_says("check", "scene.yaml", env)


def foreign(env, python=sys.executable, **settings):
    config = config_for("ppo", env, env_python=python, num_envs_per_env_runner=2, **settings)
    config._import_folders = [str(ROOT / "tests/support")]
    return config


def test_an_env_of_another_interpreter_is_learned_without_marl_in_its_process():
    with built(foreign("foreign_envs:Cues", env_config={"pay": 2})) as trained:
        learn(trained, 19, steps=4000)
        assert trained.env_runner.env.workers[0].env.modules == []
        assert trained.train()["env_runners"]["metrics"]["hits"] > 2


def test_an_id_of_another_interpreter_keeps_its_time_limit():
    with built(foreign("foreign_envs:ForeignCues-v0")) as trained:
        assert {(len(each), each.is_truncated) for each in sample(trained, 20).episodes} == {(5, True)}


def test_a_creator_of_another_interpreter_is_told_its_place():
    with built(foreign("foreign_envs:by_place", env_config={"pay": 2})) as trained:
        assert [worker.env.pay for worker in trained.env_runner.env.workers] == [2, 3]


def test_what_another_interpreter_lacks_is_named():
    Path("bare").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    Path("bare").chmod(0o755)
    for config, words in [
        (foreign("foreign_envs:Cues", "./bare"), "with NumPy.*No module named 'numpy'"),
        (foreign("foreign_envs:Cues", "old/python"), "there is no program 'old/python'"),
        (foreign("nowhere:Cues"), "cannot import 'nowhere'"),
        (foreign("foreign_envs:Cue"), "Did you mean 'Cues'"),
        (foreign("foreign_envs:Cues", env_config={"pai": 1}), "Did you mean 'pay'"),
        (foreign("foreign_envs:Cues", env_stepping="threads"), "needs env_stepping=processes"),
    ]:
        with pytest.raises(ConfigError, match=words):
            config.build_algo()


def test_what_runs_there_is_python_3_8():
    for name in ("channel", "server"):
        tree = ast.parse((ROOT / f"envs/hosting/{name}.py").read_text(), feature_version=(3, 8))
        assert not [node for node in ast.walk(tree) if "marl" in (getattr(node, "module", "") or "")]


@pytest.mark.slow
def test_python_3_8_with_gym_0_21_and_numpy_1():
    found = [*Path.home().glob(".pyenv/versions/3.8*/bin/python"), shutil.which("python3.8")]
    if not found[0]:
        pytest.skip("needs Python 3.8")
    subprocess.run([found[0], "-m", "venv", "old"], check=True)
    # gym 0.21's metadata is refused by later versions of these.
    for packages in (["setuptools==65.5.0", "wheel==0.38.4"], ["numpy==1.19.5", "gym==0.21.0"]):
        subprocess.run(["old/bin/pip", "install", "--quiet", *packages], check=True)
    with built(foreign("foreign_envs:ForeignCues-v0", "old/bin/python")) as trained:
        learn(trained, 4.8, steps=4000)
        assert trained.env_runner.env.workers[0].env.numpy == "1.19.5"
