"""`env: unity`, through the real mlagents-envs, against a stand-in for a build."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from engines import build, episodes, launches, returns
from harness import batch_of, events, learn, survivors, trainer_for, until

from marl.envs.engines.unity import Unity
from marl.envs.engines.unity_roster import Report, Roster
from marl.errors import ConfigError


def right(seen):
    return seen[..., 0] + 1


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """MLAGENTS_PYTHON, or else this interpreter with that package and its old protobuf in front."""
    if named := os.environ.get("MLAGENTS_PYTHON"):
        return named
    folder = tmp_path_factory.mktemp("mlagents")
    options = ["--quiet", "--no-compile", "--no-deps", "--ignore-requires-python", "--target", folder]
    packages = ["mlagents-envs==1.1.0", "protobuf==3.20.3", "grpcio==1.76.0"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)
    program = folder / "python"
    program.write_text(
        f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(folder))} exec {shlex.quote(sys.executable)} "$@"\n'
    )
    program.chmod(0o755)
    return str(program)


@pytest.fixture
def config(python):
    yield (
        lambda *flags, **keys: (
            {"binary": build("unity", python), "args": list(flags), "survey_steps": 12} | keys
        )
    )
    assert not survivors([each["pid"] for each in launches()], 0)


@pytest.mark.slow
def test_areas_that_decide_at_different_steps_are_envs_with_masks_images_and_last_observations(
    python, config, monkeypatch
):
    monkeypatch.setenv("DISPLAY", ":77")  # the stand-in needs none
    keys = config("--areas=3", "--period=2", "--camera", "--hybrid", parameters={"prize": 0.5})
    with batch_of(lambda: Unity(python, **keys), 3) as envs:
        assert envs.team.members == {"Team": [0, 1]} and envs.team.agents[0].actions.width == 3
        played = episodes(envs, 2, answer=right)
        sockets = [each for child in psutil.Process().children(True) for each in child.net_connections()]
    (listener,) = (each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN)
    assert listener.endswith("127.0.0.1") and ["-nographics" in each["argv"] for each in launches()] == [
        True,
        False,
    ]
    for area, own in enumerate(played):
        for episode in own:
            assert [step.obs_batch.obs[0, 1].tolist()[1:] for step in episode] == [
                [area, t] for t in (0, 2, 4, 6)
            ]
            assert returns(episode) == [6, 6] and episode[-1].truncated[0]
    first = played[0][0][0].obs_batch
    assert first.action_mask[0, 0, 0].tolist() == [False, True, True]
    assert first.pixels[0, 0].reshape(6, 8, 3).tolist() == [[[y, x, 200] for x in range(8)] for y in range(6)]


@pytest.mark.slow
def test_an_agent_that_dies_shares_its_groups_later_rewards_and_returns_under_a_new_id(python, config):
    with batch_of(lambda: Unity(python, **config("--areas=2", "--dies")), 2) as envs:
        played = episodes(envs, 3, answer=right)
    for episode in (*played[0], *played[1]):
        assert [step.obs_batch.present[0].sum() for step in episode] == [2, 2, 1, 1, 1, 1, 1]
        assert returns(episode) == [7.5, 8]  # 2 + 2 + 1 + 1 + 1 + 1, and a fine of its own


@pytest.mark.slow
def test_a_team_learns_through_a_curriculum_and_a_killed_player(python, config):
    stages = [{"options": {"prize": 1}, "until": {"env_steps": 1000}}, {"options": {"prize": 10}}]
    keys = {"env_config": config("--areas=8"), "env_python": python, "curriculum": stages}
    with trainer_for("mappo", "unity", num_envs_per_env_runner=8, **keys) as run:
        assert run.train()["env_runners"]["episode_return_max"] <= 12
        os.kill(launches()[-1]["pid"], signal.SIGKILL)
        until(lambda: run.train() and events("env_restart"), 20)
        learn(run, 115, steps=4000)  # random play earns 60 of 120
    assert ["killed by signal 9" in each["message"] for each in events("env_restart")] == [True]


def test_an_interpreter_without_the_package_is_named():
    with pytest.raises(ConfigError, match=r"needs mlagents-envs 1\.1.*set env_python"):
        Unity(binary=build("unity"))
    assert not Path("launches.jsonl").exists()


def said(id, group_reward=0.0, ends=False, group=1, behaviour="A", reward=0.0):
    return Report(id, behaviour, group, reward, group_reward, False if ends else None, [], None)


def seated(*reports):
    roster = Roster()
    roster.ticks(reports)
    roster.close_seats()
    for arena, squad in enumerate(roster.squads()):
        for place, seat in enumerate(squad.seats):
            seat.arena, seat.name = arena, place
    return roster


def test_a_groups_reward_counts_once_when_its_members_report_in_turn():
    """The group earns 1, 2, 4, 8 and 16 in five ticks. Each member is told what has come since its last."""
    roster = seated(said(0), said(1))
    messages = (
        [said(0, 1)],
        [said(1, 3, reward=0.5)],
        [said(0, 6, ends=True)],
        [said(1, 12)],
        [said(1, 16, ends=True)],
    )
    paid = [roster.ticks(message)[0].rewards for message in messages]
    assert paid == [{0: 1, 1: 1}, {1: 0.5}, {0: 6, 1: 6}, {0: 8, 1: 8}, {0: 16, 1: 16}]


def test_a_member_that_comes_back_is_not_paid_twice():
    roster = seated(said(0), said(1))
    messages = (
        [said(0, 1, ends=True), said(1, 1)],
        [said(1, 2)],
        [said(1, 4), said(5, 4)],
        [said(1, 8, ends=True)],
    )
    paid = [roster.ticks(message)[0].rewards for message in (*messages, [said(5, 24)])]
    assert paid == [dict.fromkeys([0, 1], reward) for reward in (1, 2, 4, 8, 16)]


def test_new_ids_and_new_groups_take_free_seats_and_one_too_many_is_refused():
    roster = seated(said(7, group=0), said(0, group=2), said(1, group=1))
    ticks = roster.ticks(
        [said(0, ends=True, group=2), said(7, ends=True, group=0), said(8, group=0), said(9, group=3)]
    )
    assert {arena: (list(tick.ended), list(tick.asking)) for arena, tick in ticks.items()} == {
        1: ([0], [0]),
        2: ([0], [0]),
    }
    with pytest.raises(ConfigError, match=r"Raise env_config\.survey_steps"):
        roster.ticks([said(10, group=1)])


def test_a_group_that_was_short_of_an_agent_in_the_survey_has_a_seat_for_it():
    roster = seated(said(0), said(1), said(2, group=2), said(3, group=3, behaviour="B"))
    assert [len(squad.seats) for squad in roster.squads()] == [2, 2, 1]
    assert list(roster.ticks([said(4, group=2)])[1].asking) == [1]
