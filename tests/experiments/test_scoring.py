"""Scores beside baselines, videos, and runs that begin from other weights."""

import json
import shutil
import signal
from pathlib import Path

import av
import numpy as np
import pytest
from harness import built, config_for, lines, marl_says
from PIL import Image

import marl
from marl.config.experiment import load_experiment
from marl.envs import parallel_env
from marl.envs.active_pose import ActivePose
from marl.errors import ConfigError
from marl.experiments import training
from marl.experiments.scoring import score_run
from marl.sampling.evaluation import is_gain, paired_interval

HERE = ["num_env_runners=0", "num_gpus_per_env_runner=0"]


def test_a_gain_that_comes_from_a_few_long_episodes_counts():
    gains = [4000, 2500, 900, 40, 10, 0, -5, -20, -30, -60]
    assert is_gain(gains) and paired_interval(gains)["low"] < 0
    assert not any(map(is_gain, ([3, -2, 1, -1], [0, 0, 0], [-5, -6], [9])))


def test_a_paired_interval_on_paper():
    # The standard error is 1 / sqrt(3), and Student's t is 4.303.
    assert paired_interval([1, 2, 3]) == pytest.approx({"mean": 2, "low": -0.484, "high": 4.484}, abs=1e-3)
    assert paired_interval([1]) == {"mean": 1, "low": None, "high": None}


def test_the_shipped_policy_beats_fixed_cameras_and_is_filmed():
    brief = [*HERE, "env_config.episode_steps=60", "env_config.tier=keypoints"]
    scores = score_run(Path("active-pose-crowd"), brief, 4, Path("film.mp4"))
    assert (
        list(scores["baselines"]) == ["fixed", "formation", "greedy", "random"] and "stand_in" not in scores
    )
    fixed = scores["baselines"]["fixed"]
    assert scores["metrics"]["mpjpe_mm"] < 0.75 * fixed["metrics"]["mpjpe_mm"]
    assert {"pck_20", "lost_joints", "near_person", "near_camera"} <= scores["metrics"].keys()
    pairs = list(zip(scores["by_episode"], fixed["by_episode"], strict=True))
    assert len(pairs) == 4 and all(own["seed"] == other["seed"] >= 2**30 for own, other in pairs)
    differences = [own["mpjpe_mm"] - other["mpjpe_mm"] for own, other in pairs]
    assert fixed["policy_minus_this"]["mpjpe_mm"] == paired_interval(differences)
    with av.open("film.mp4") as film:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in film.decode(video=0)]
    assert np.shape(frames) == (60, 480, 960, 3) and np.abs(frames[0] - frames[-1]).mean() > 5


def test_the_shipped_policy_flies_five_cameras():
    config = load_experiment("active-pose-crowd").settings.env_config | {"cameras": 5, "people": 9}
    env, policy = (
        parallel_env(ActivePose, **config | {"observed_people": 8}),
        marl.load_policy("active-pose-crowd"),
    )
    try:
        seen, errors = env.reset(seed=0)[0], []
        for _ in range(60):
            seen, *_, infos = env.step(policy.act(seen))
            errors.append(infos["camera_4"]["metrics"]["mpjpe_mm"])
    finally:
        env.close()
    assert np.mean(errors[20:]) < 15  # random moves give about 30


def test_any_env_that_can_render_is_filmed_and_others_are_refused():
    with built(
        config_for("ppo", "mpe2.simple_spread_v4:parallel_env", env_config={"max_cycles": 5})
    ) as trained:
        trained.save_to_path("spread")
    assert "with 95% intervals" in marl_says("eval", "spread", "--episodes", 2, "--video", "film.gif")
    assert Image.open("film.gif").n_frames > 2
    with built(config_for("ppo")) as trained:
        trained.save_to_path("cues")
    assert "draws nothing" in marl_says("eval", "cues", "--video", "film.gif", status=2)
    assert "must end in .mp4 or .gif" in marl_says("eval", "cues", "--video", "film.avi", status=2)
    assert Image.open("film.gif").n_frames > 2


def test_check_draws_the_keypoints(monkeypatch):
    monkeypatch.setattr("marl.envs.checker.STEPS", 10)
    assert "runs/active-pose-check.png" in marl_says("check", "active-pose", "num_envs_per_env_runner=1")
    picture = np.array(Image.open("runs/active-pose-check.png"))
    assert (picture[:240, :320] == (0, 230, 90)).all(-1).any()  # a left joint, in the first camera's view


def test_pretraining_hands_on_its_weights_and_is_not_repeated(monkeypatch):
    Path("two.yaml").write_text(
        "{algorithm: ppo, env: cue-matching, num_envs_per_env_runner: 8, seed: 0, lr: 0,"
        " stop: {env_steps: 1000}, pretrain: {lr: 0.003, stop: {env_steps: 6000}}}"
    )
    marl_says("train", "two.yaml", "--out", "run")
    (row,), first = lines("run/metrics.jsonl"), lines("run/pretrain/metrics.jsonl")
    assert first[0]["episode_return"] < 3 and row["episode_return"] > 7 and row["env_steps"] == 1024
    Path("run/checkpoints").rename("lost")  # as if it was killed between the stages
    assert "Pre-training, into" not in marl_says("resume", "run")
    assert (
        lines("run/pretrain/metrics.jsonl") == first and lines("run/metrics.jsonl")[0]["episode_return"] > 7
    )
    shutil.rmtree("run/checkpoints")
    assert "run/pretrain" in marl_says("eval", "run", status=2)
    with monkeypatch.context() as patch:
        patch.setattr(training.bottleneck, "explain", lambda *_: signal.default_int_handler(2, None))
        marl_says("resume", "run", "pretrain.stop.env_steps=7000", status=130)
    assert load_experiment("run/config.yaml").run.pretrain["stop"] == {"env_steps": 7000}
    marl_says("resume", "run")
    marl_says("train", "two.yaml", "pretrain=null", "start_from=run", "--out", "next")
    assert lines("next/metrics.jsonl")[0]["episode_return"] > 7
    marl_says(
        "train",
        "two.yaml",
        "env_config.agents=2",
        "pretrain.env_config.agents=3",
        "pretrain.stop.env_steps=1",
        "--out",
        "odd",
        status=2,
    )
    assert lines("odd/pretrain/metrics.jsonl")  # the refusal of the second stage keeps the first


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("pretrain.stop=null", "needs a `stop` of its own"),
        ("pretrain.stop.env_steps=null", "needs a `stop` of its own"),
        ("pretrain.recurrent=true", "must keep the algorithm and the network"),
        ("pretrain.gama=1", "In `pretrain`: 'gama'.*Did you mean 'gamma'"),
    ],
)
def test_a_bad_first_stage_is_refused_before_launch(override, cause):
    with pytest.raises(ConfigError, match=cause):
        load_experiment("active-pose-crowd", [override])


@pytest.mark.slow
def test_a_run_on_keypoints_is_scored_on_pixels_and_prints_the_gap():
    config = {
        "tier": "keypoints",
        "calibration_views": 3000,
        "episode_steps": 20,
        "ctcr": True,
        "world_dynamics": True,
    }
    settings = [
        "stop.env_steps=1000",
        "final_evaluation_episodes=2",
        "evaluation_config.num_envs_per_env_runner=2",
    ]
    shown = marl_says(
        "train",
        "active-pose",
        *HERE,
        *settings,
        "individual_rewards=true",
        f"env_config={json.dumps(config)}",
        "--out",
        "run",
    )
    assert (
        "policy on the stand-in" in shown and len(list(Path("run/logs").glob("simulator-evaluation*"))) == 2
    )
    scores = json.loads(Path("run/evaluation.json").read_text())
    real, modelled = (each["metrics"]["mpjpe_mm"] for each in (scores, scores["stand_in"]))
    assert scores["stand_in"]["policy_minus_this"]["mpjpe_mm"]["mean"] == pytest.approx(real - modelled) != 0
    assert "auxiliary_teammates" in lines("run/metrics.jsonl")[-1]["learners"]["default_policy"]
