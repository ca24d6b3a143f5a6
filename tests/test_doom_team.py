import json
import os
import subprocess
import uuid
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
from harness import MARL, environment, lines, marl_here, marl_says, processes_marked, survivors, until

import marl
from marl.config.experiment import load_experiment
from marl.envs.doom_team import DoomTeam, features, match
from marl.errors import ConfigError, WeightsError
from marl.simulators import private_network


def games(mark):
    return [each for each in map(psutil.Process, processes_marked(mark)) if each.name() == "vizdoom"]


@pytest.mark.slow
def test_it_trains_on_two_runners_outlives_a_game_and_is_filmed(capfd):
    mark, log = str(uuid.uuid4()), Path("run/metrics.jsonl")
    allowed = "env_config.allow_open_ports=true"  # for a machine that has no namespaces
    brief = ["stop.env_steps=900", "min_sample_timesteps_per_iteration=0", "env_config.max_steps=40"]
    words = [
        *MARL,
        "train",
        "doom-team",
        *brief,
        allowed,
        "final_evaluation_episodes=0",
        "simulated_gpus=1",
        "--out",
        "run",
    ]
    with subprocess.Popen(words, env=environment(MARK=mark)) as training:
        until(lambda: (log.exists() and log.read_text()) or training.poll() is not None, 300)
        playing = games(mark)
        playing[-1].kill()
        assert training.wait(300) == 0 and len(playing) == 4
    assert not survivors(processes_marked(mark)) and [each.name for each in Path().iterdir()] == ["run"]
    _, *runners = json.loads(Path("run/placement.json").read_text())["processes"]
    assert [(each["gpu_share"], len(each["models"])) for each in runners] == [(0.5, 1)] * 2
    row = lines(log)[-1]
    assert row["events"] == {"env_restart": 1} and row["learners"]["team"]["total_loss"] > 0
    assert row["episodes"] >= row["env_steps"] // 40 - 3  # the lost one, and those under way
    assert "The game of player" in lines("run/events.jsonl")[0]["message"] and row["metrics"]["kills"] > 0

    capfd.readouterr()
    marl_here("eval", "run", "--episodes=1", "--json", "--video=clip.mp4", "num_env_runners=0")
    scores = json.loads(capfd.readouterr().out)
    assert len(scores["baselines"]["random"]["by_episode"]) == 1
    with av.open("clip.mp4") as clip:
        frames = [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)]
    assert len(frames) == 40 and frames[0].shape == (240, 640, 3) and (frames[0] != frames[-1]).any()


def test_the_games_play_in_a_network_of_their_own(monkeypatch):
    monkeypatch.setenv("MARK", mark := str(uuid.uuid4()))
    try:
        playing = match.Match(2, 1)
    except ConfigError as error:
        pytest.skip(str(error))
    with closing(playing):
        playing.advance([[0, 0, 1]] * 2, 4)
        pids = [each.pid for each in games(mark)]
        (network,) = {os.readlink(f"/proc/{pid}/ns/net") for pid in pids}
        assert len(pids) == 2 and network != os.readlink("/proc/self/ns/net")
        assert not [each for each in psutil.net_connections("inet") if each.pid in pids]
    assert not survivors(pids)


def test_without_namespaces_it_is_refused_unless_allowed(monkeypatch):
    monkeypatch.setattr(private_network, "SCRIPT", ["sh", "-c", "echo unshare: not permitted >&2"])
    with pytest.raises(ConfigError, match=r"\(unshare: not permitted\).*env_config.allow_open_ports=true"):
        match.Match(2, 1)
    monkeypatch.setattr(match.Match, "_together", lambda *_: None)  # so that no port opens
    with closing(match.Match(2, 1, allow_open_ports=True)) as allowed:
        assert len(allowed.games) == 2


def test_the_features_and_their_pin_are_those_that_stored_policies_have():
    model = marl.load_model(features.ResNetStages, features.published_weights())
    given = model((np.arange(120 * 160 * 3) ** 2 % 251).astype(np.uint8).reshape(1, 120, 160, 3))[0]
    # From the release's own ResNet.
    assert model.identity.sha256.startswith("96cf2e7e50761b2a") and model.name.startswith("ResNetStages(")
    wanted = [3.11665, 2.72231, 3.18127, 2.64235, 3.16857, 2.70153, 3.20459, 2.71682]
    np.testing.assert_allclose(given.reshape(4, 5, 2, 32).mean((1, 3)).ravel(), wanted, rtol=1e-4)
    assert "layer1.1.bn2.weight" in model.module.state_dict()  # as in weights that were pushed


def test_the_presets_see_frames_unless_they_are_given_the_envs_own_weights():
    usual, given = (
        load_experiment("doom-team-mappo", each).settings for each in ([], ["env_config.weights=w"])
    )
    assert usual.perception and usual.env_config == {"frames": True}
    assert not given.perception and given.env_config == {"frames": False, "weights": "w"}
    with pytest.raises(ConfigError, match="with `frames`, the env has no model"):
        DoomTeam(frames=True, weights="w")


def test_a_missing_extra_gets_one_line(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == "vizdoom" else True)
    (line,) = marl_says("train", "doom-team", status=2).splitlines()
    assert line.endswith("needs vizdoom. Run: pip install 'marl-sim[doom]'")


def test_a_missing_model_gets_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(
        WeightsError, match=r"\ACannot get timm/resnet18.a1_in1k.*env_config.weights=FILE\.\Z"
    ):
        features.published_weights()
