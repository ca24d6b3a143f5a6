"""What an env does to its process does not reach the trainer."""

import random
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import active_pose, built, command, config_for, learn

from marl.devices.context import Context, entered
from marl.envs.active_pose import ActivePose
from marl.envs.active_pose.tiers.driver import Driver
from marl.errors import UnrealCVError
from marl.processes.process_state import ProcessState


def state():
    return ProcessState.now(), np.geterr(), signal.getsignal(signal.SIGINT)


@pytest.mark.parametrize("algorithm", ["ppo", "qmix"])
def test_an_env_keeps_its_switches_and_the_trainer_its_own(algorithm):
    before = state()
    with built(
        config_for(algorithm, "meddling_envs:Meddling", num_envs_per_env_runner=8, lr=3e-3, local=True)
    ) as trained:
        during = state()
        learn(trained, goal=8, steps=4000)
        assert state() == during and during[1:] == before[1:] and torch.get_num_threads() == 1
    assert state() == before


def test_an_env_that_seeds_the_global_generators_does_not_make_a_losss_noise_repeat():
    drawn = []

    def noisy(outputs, rows):
        drawn.append((random.random(), np.random.random(), torch.rand(()).item()))
        return {}

    with built(config_for("ppo", "meddling_envs:Seeding", extra_loss=noisy)) as trained:
        trained.train(), trained.train()
    assert [len(set(column)) for column in zip(*drawn, strict=True)] == [len(drawn)] * 3


def test_two_algorithms_give_the_threads_back_in_any_order():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    first, second = (config_for("ppo").build_algo() for _ in range(2))
    first.stop()
    held = torch.get_num_threads()
    second.stop()
    assert (held, torch.get_num_threads()) == (1, 2)
    torch.set_num_threads(before)


def test_an_env_may_parse_the_command_line_and_leave_a_thread():
    assert (
        "Done."
        in command(
            "train", "cue-matching", "env=meddling_envs:Scripted", "env_config=null", "stop.env_steps=100"
        ).stdout
    )


def test_a_segfault_shows_its_place_on_the_screen_and_in_the_logs():
    said = command(
        "train",
        "cue-matching",
        "env=meddling_envs:Crashing",
        "env_config=null",
        "--out",
        "run",
        status=-signal.SIGSEGV,
    )
    for text in (said.stderr, Path("run/logs/crash.log").read_text()):
        assert "Segmentation fault" in text and "meddling_envs.py" in text


def test_an_engine_that_opens_once_gets_its_cure_named():
    with pytest.raises(RuntimeError, match=r"(?s)open already.*evaluation_num_env_runners"):
        config_for("ppo", "meddling_envs:Engine", evaluation_interval=1, local=True).build_algo()


def test_an_array_among_the_infos_is_passed_over():
    with built(config_for("ppo", "meddling_envs:Chatty", local=True)) as trained:
        assert trained.train()["env_runners"]["episode_len_mean"] == 10


def test_active_pose_does_not_build_on_a_simulator_that_dies_after_its_set_up(monkeypatch):
    set_up = Driver._set_up
    monkeypatch.setattr(Driver, "_set_up", lambda self: set_up(self) or self._simulator.kill())
    with pytest.raises(UnrealCVError):
        active_pose(1)


def test_each_simulator_of_a_batch_has_its_own_envs_log(tmp_path):
    here = Context(runner_index=2, env_index=2, num_envs=2, runner_envs=4, log_dir=tmp_path)
    with entered(here), closing(ActivePose()):
        assert sorted(file.name.split("-")[2] for file in tmp_path.glob("simulator-*")) == ["env2", "env3"]
