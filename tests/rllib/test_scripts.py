"""What scripts and notebooks call around training."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import built, config_for, lines, marl_says, played_by
from ray.rllib.algorithms.algorithm import Algorithm

import marl
from marl.algorithms import VDN
from marl.envs.games import CueMatching
from marl.errors import ConfigError

BRIEF = {"train_batch_size_per_learner": 100, "min_sample_timesteps_per_iteration": 0, "num_epochs": 1}


def test_train_does_what_the_command_does_and_returns_the_run(capsys):
    settings = {"algorithm": "ppo", "env": "cue-matching", "seed": 0, "final_evaluation_episodes": 2, **BRIEF}
    run = marl.train(None, "stop.env_steps=200", **settings)
    assert (
        run.path.parent == Path("runs").absolute() and f"The run is in {run.path}" in capsys.readouterr().out
    )
    marl_says("train", run.path / "config.yaml", "--out", "again")
    assert [row["learners"] for row in run.metrics] == [
        row["learners"] for row in lines("again/metrics.jsonl")
    ]
    assert run.evaluation["episodes"] == 2 and marl.load_policy(run).acting == run.evaluation["acting"]
    marl_says("resume", run.path, "stop.env_steps=300")
    assert run.metrics[-1]["env_steps"] == 300
    with pytest.raises(ConfigError, match="never overwritten"):
        marl.train("cue-matching", out=run)
    with pytest.raises(ConfigError, match="Did you mean 'gamma'"):
        marl.train("cue-matching", gama=0.9)


def test_train_takes_a_notebooks_values_and_refuses_those_that_no_file_can_hold():
    settings = {"algorithm": "ppo", "env": CueMatching, "stop": {"env_steps": np.int64(100)}, **BRIEF}
    run = marl.train(settings, env_config={"steps": np.int64(4)}, import_folders=[Path("lib")])
    assert run.metrics[-1]["episode_length"] == 4
    assert "marl.envs.games:CueMatching" in (run.path / "config.yaml").read_text()
    for wrong in ({"env": lambda config: CueMatching()}, {"env_config": {"steps": len}}):
        with pytest.raises(ConfigError, match=r"marl\.register_env"):
            marl.train(settings | wrong, out="refused")
    with pytest.raises(ConfigError, match="as its own"):
        marl.train(settings, ["seed=1"], out="refused")
    assert not Path("refused").exists()


def test_dir_lists_the_api_and_nothing_else():
    public = {name for name in dir(marl) if not name.startswith("__")}
    assert public == {*marl.__all__, "algorithms", "envs", "errors", "simulators"}
    assert all(getattr(marl, name) for name in public)


def test_each_call_of_a_ray_2_script_works_or_names_what_to_call(tmp_path):
    with built(config_for("vdn", num_envs_per_env_runner=8)) as algorithm:
        result, path = algorithm.train(), algorithm.save_to_path("my run")
        assert result["env_runners"]["episode_reward_mean"] == result["episode_reward_mean"] > 0
        assert algorithm.evaluate()["env_runners"]["episode_reward_mean"] > 0
        for call in (
            algorithm.get_policy,
            lambda: algorithm.compute_single_action([0] * 5),
            lambda: algorithm.get_module().forward_inference({"obs": torch.zeros(1, 5)}),
        ):
            with pytest.raises((NotImplementedError, ValueError), match=r"marl\.load_policy\(algorithm\)"):
                call()
        live, steps = marl.load_policy(algorithm), algorithm.env_steps
        assert algorithm.train()["learners"]
    assert played_by(live, CueMatching()) == played_by(marl.load_policy(path), CueMatching())
    for kind, source in [(VDN, Path(path).as_uri()), (Algorithm, path)]:
        (restored := kind.from_checkpoint(source)).stop()
        assert type(restored) is VDN and restored.env_steps == steps


def test_a_slow_start_brings_no_advice_on_reuse_actors(monkeypatch):
    said, logger = [], logging.getLogger("ray.tune.trainable.trainable")
    monkeypatch.setattr("ray.tune.trainable.trainable.SETUP_TIME_THRESHOLD", 0)
    monkeypatch.setattr(logger, "info", said.append)
    with built(config_for("vdn")):
        assert not any("reuse_actors" in each for each in said)
