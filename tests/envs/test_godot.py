"""`env: godot`, against a stand-in for a build."""

import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest
from engines import build, episodes, launches, returns
from harness import batch_of, events, learn, marl_here, survivors, trainer_for, until

from marl.envs.engines.game import arena_size
from marl.envs.engines.godot import Godot
from marl.errors import ConfigError, EnvError, SimulatorError
from marl.simulators.ports import is_listening

BIT, ARENA, AGE, SEED = range(4)  # the stand-in's observation
SHORT = {"train_batch_size_per_learner": 64, "min_sample_timesteps_per_iteration": 1, "num_epochs": 1}


def config(*flags, **keys):
    return {"binary": build("godot"), "args": [f"--{flag}" for flag in flags], **keys}


def pool(*flags, count=1, options=None, **keys):
    return batch_of(lambda: Godot(**config(*flags, **keys)), count, **(options or {}))


def trainer(*flags, algorithm="ppo", **settings):
    return trainer_for(algorithm, "godot", env_config=config(*flags), **settings)


@pytest.fixture(autouse=True)
def _no_game_is_left():
    yield
    assert not Path("launches.jsonl").exists() or not survivors([each["pid"] for each in launches()], 0)


@pytest.mark.parametrize(
    ("names", "given", "size"),
    [("aaaa", None, 1), ("abab", None, 2), ("aabbaabb", None, 4), ("aab", None, 3), ("aaaa", 2, 2)],
)
def test_an_arena_is_the_shortest_row_of_names_that_repeats(names, given, size):
    assert arena_size([[name] for name in names], given) == size


def test_each_arena_is_an_env_and_policy_names_are_groups(caplog):
    with pool("arenas=3", "stagger=1", "policies=scout,pilot", count=3) as envs:
        assert envs.team.members == {"scout": [0], "pilot": [1]}
        assert [agent.actions.width for agent in envs.team.agents] == [1, 3]
        played = episodes(envs, 2)
    for arena, own in enumerate(played):
        for episode in own:
            ages = [step.obs_batch.obs[0, 0, AGE] for step in episode[:-1]]
            assert ages == list(range(5 + arena)) and episode[0].obs_batch.obs[0, 1, ARENA] == arena
            assert returns(episode) == [5 + arena] * 2 and episode[-1].metrics["is_success"] == 1
    assert "6 agents are taken as 3 arenas of scout_0, pilot_0" in caplog.text and len(launches()) == 1


def test_games_are_launched_until_there_are_enough_arenas_each_with_its_port_and_seed(caplog):
    with pool("arenas=4", "old", count=5, agents_per_arena=2) as envs:
        assert envs.team.members == {"shared_policy": [0, 1]}
        firsts = [own[0][0].obs_batch.obs[0, 0] for own in episodes(envs, 1)]
    assert [(each[ARENA], each[SEED]) for each in firsts] == [(0, 0), (2, 0), (0, 2), (2, 2), (0, 4)]
    assert len({each["port"] for each in launches()[-3:]}) == 3 and "1 of a game's 2 arenas" in caplog.text
    argv = launches()[0]["argv"]
    assert argv[argv.index("--fixed-fps") + 1] == "60" and "--headless" in argv


@pytest.mark.parametrize(
    ("flags", "options", "is_cut"),
    [([], {}, False), (["says_late"], {}, True), ([], {"time_limit": 5}, True)],
)
def test_the_next_episodes_observation_is_never_taken_for_a_last_one(flags, options, is_cut):
    with pool(*flags, options=options) as envs:
        ((first, second),) = episodes(envs, 2)
    assert (first[-1].truncated[0], first[-1].terminated[0]) == (is_cut, not is_cut)
    last = first[-1].obs_batch
    assert last.present[0, 0] == is_cut and last.obs[0, 0, AGE] == (4 if is_cut else 0)
    assert second[0].obs_batch.obs[0, 0, AGE] == 0 and returns(first) == returns(second) == [5]


def test_an_episode_lasts_until_each_agent_has_been_done():
    with pool("policies=a,b", "first_dies") as envs:
        assert [returns(each) for each in episodes(envs, 2)[0]] == [[5, 5]] * 2


def test_an_ending_that_the_reset_itself_may_have_caused_is_no_episode():
    with pool("reset_ends") as envs:
        assert returns(episodes(envs, 1)[0][0]) == [5]


def test_an_arena_that_is_cut_short_sits_out_the_rest_of_its_episode():
    with pool("arenas=2", "length=3", "stagger=4", count=2) as envs:
        short, long = episodes(envs, 3, limit=4)
    assert [returns(each) for each in (*short, *long)] == [[3]] * 3 + [[4]] * 3
    assert not any(each[0].obs_batch.obs[0, 0, AGE] for each in long) and len(launches()) == 1


@pytest.mark.parametrize(("relaunch", "age", "count"), [(True, 0, 2), (False, 3, 1)])
def test_a_game_whose_arenas_are_all_cut_short_is_launched_again(relaunch, age, count):
    with pool("length=100", relaunch=relaunch) as envs:
        assert episodes(envs, 2, limit=3)[0][1][0].obs_batch.obs[0, 0, AGE] == age
    assert len(launches()) == count


@pytest.mark.parametrize("depth", [3, 4], ids=["vulkan", "opengl"])
def test_images_are_upright_and_new_at_each_step(depth, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":77")  # the stand-in only looks for one
    with pool(f"camera={depth}", "policies=a,b") as envs:
        ((episode,),) = episodes(envs, 1)
        assert envs.render(0, insist=True).shape == (6, 16, 3)
    for time_step, step in enumerate(episode[:-1]):
        expected = [[[y, x, time_step] for x in range(8)] for y in range(6)]
        assert step.obs_batch.pixels[0, 1].reshape(6, 8, 3).tolist() == expected


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        (["camera=3"], {"graphics": False}, "the camera 'eye_2d' needs them"),
        (["camera=3"], {"speedup": 8, "action_repeat": 4}, "would repeat old frames"),
        (
            ["arenas=3"],
            {"agents_per_arena": 2},
            r"\(3 of shared_policy\) form equal arenas only in rows of 1, 3",
        ),
        (["fault=repeated"], {}, "the observation 'others'.*padded box"),
        ([], {"port": 11008}, "`port` is for the editor"),
        ([], {"binary": None, "speedup": 2}, "`speedup` is passed to a build"),
        ([], {"env_path": "game"}, "'env_config.env_path' is not a setting"),
        ([], {"options": {"stages": [{"level": 1}]}}, "cannot pass options to a game"),
        ([], {"options": {"max_agents": 3}}, "max_agents"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, keys, message):
    with pytest.raises(ConfigError, match=message), pool(*flags, **keys):
        pass


@pytest.mark.parametrize("binary", [".", "project.godot", "game.exe"])
def test_a_project_or_a_windows_build_is_refused(binary):
    with pytest.raises(ConfigError, match="export the game for Linux"):
        Godot(binary=binary)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("human", r"Nothing connected to port \d+ within 1 s"),
        ("mute", "did not describe its agents"),
        ("nameless", "described its agents wrongly.*n_agents"),
        ("huge", "announced a message of 2,147,483,648 bytes"),
        ("garbage", "sent b'<html>', which is not the JSON"),
        ("few", "sent `obs` as .*not as a list for 1 agents"),
        ("keyless", "the observation 'obs' of shared_policy_0"),
        ("short", "the observation 'obs' of shared_policy_0.*size 1"),
    ],
)
def test_a_game_that_breaks_the_protocol_gets_a_quick_error(fault, message):
    start, options = time.monotonic(), {"retries": 2 * (fault == "human")}
    with (
        pytest.raises((EnvError, SimulatorError), match=message),
        pool(f"fault={fault}", options=options, start_timeout_s=1) as envs,
    ):
        episodes(envs, 1)
    assert time.monotonic() - start < 10 and len(launches()) == 1


def test_the_editor_is_waited_for_on_loopback_and_is_never_launched():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = [build("godot"), f"--port={port}", "--arenas=2"]
    play = threading.Thread(target=lambda: until(lambda: is_listening(port), 20) and subprocess.run(program))
    play.start()
    with batch_of(lambda: Godot(port=port), 2) as envs:
        assert [returns(own[0]) for own in episodes(envs, 1)] == [[5], [5]]
        with pytest.raises(ConfigError, match="Another env has the editor's game"):
            Godot(port=port)
    play.join(10)
    assert not play.is_alive() and len(launches()) == 1


def test_a_nan_costs_only_its_arenas_episode():
    with trainer("arenas=2", "fault=nan", num_envs_per_env_runner=2, **SHORT) as run:
        sampled = run.train()["env_runners"]
    assert [each["env"] for each in events("quarantine")] == [0] and not events("env_restart")
    assert sampled["failed_episodes"] == 1 and sampled["episode_len_max"] == 5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"env_stepping": "threads"},
        {"sampling": "async"},
        pytest.param({"env_stepping": "processes"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_killed_game_costs_its_arenas_one_episode(settings):
    with trainer("arenas=2", "length=7", num_envs_per_env_runner=4, **SHORT, **settings) as run:
        run.train()
        victim, spared = launches()
        os.kill(victim["pid"], signal.SIGKILL)
        until(lambda: run.train() and len(launches()) >= 3, 10)
        sampled = run.train()["env_runners"]
        assert survivors([spared["pid"]], 0) and sampled["episode_len_min"] == sampled["episode_len_max"] == 7
    (restart,) = events("env_restart")
    assert "killed by signal 9" in restart["message"] and len({each["env_seed"] for each in launches()}) == 3


def test_a_frozen_game_is_replaced():
    with trainer(step_timeout_s=0.5, **SHORT) as run:
        os.kill(launches()[0]["pid"], signal.SIGSTOP)
        assert run.train()["env_runners"]["episode_len_mean"] == 5
    assert "step_timeout_s" in events("env_restart")[0]["message"]


@pytest.mark.slow
def test_a_team_learns_on_remote_runners():
    settings = {"num_env_runners": 2, "num_envs_per_env_runner": 4, "num_cpus_per_env_runner": 0.5}
    with trainer("arenas=4", "policies=a,a,b", algorithm="vdn", **settings) as run:
        assert len({each["env_seed"] for each in launches()}) == 2
        learn(run, 4.8, steps=3000)  # random play earns 2.5


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("Xvfb"), reason="needs Xvfb")
def test_the_commands_check_train_and_film_a_game(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    keys = {
        "algorithm": "ppo",
        "env": "godot",
        "env_config": config("arenas=2", "stagger=1", "camera=4"),
        "seed": 0,
    }
    Path("game.yaml").write_text(str(keys | {"num_envs_per_env_runner": 2, "stop": {"env_steps": 100}}))
    checked = marl_here("check", "game.yaml").stdout
    assert "6x8x3 image" in checked and "its 2 arenas" in checked and "same seed" not in checked
    marl_here("train", "game.yaml", "num_epochs=1", "final_evaluation_episodes=4")
    (run,) = (each for each in Path("runs").iterdir() if each.is_dir())
    marl_here("eval", run, "--episodes", 2, "--video", "game.gif")
    assert Path("game.gif").read_bytes().startswith(b"GIF")
