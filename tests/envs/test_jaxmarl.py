"""Compiling takes seconds for each scenario and number of envs, so these tests share one of each env."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import lines, marl_here, marl_says, run

import marl
from marl.devices.context import Context, entered
from marl.envs.jaxmarl import Overcooked, Smax
from marl.envs.specs.spaces import image_axes
from marl.errors import ConfigError

ENVS = 4
ALL = np.arange(ENVS)
EAST, STOP, FIRST_ATTACK = 1, 4, 5


@pytest.fixture(scope="module", autouse=True)
def _quick_compiling():
    import jax

    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="module")
def smax():
    with entered(Context(num_envs=ENVS)):
        return Smax(map_name="3m", max_steps=30)


def battles(env, seeds, act):
    """Each env's index, and the steps of its episode."""
    seen, episodes, over = env.reset(ALL, seeds), [[] for _ in ALL], np.zeros(ENVS, bool)
    while not over.all():
        step = env.step(act(seen))
        for index in ALL[~over]:
            episodes[index].append(step)
        seen, over = step.observation, over | step.terminated
    return list(enumerate(episodes))


def focus_fire(seen):
    targets = seen.action_mask[..., FIRST_ATTACK:]
    return np.where(targets.any(-1), FIRST_ATTACK + targets.argmax(-1), EAST)


def test_a_battle_is_won_when_the_enemy_is_dead_and_that_pays_the_team_2_in_all(smax):
    outcomes = set()
    for first in range(0, 32, ENVS):
        for index, steps in battles(smax, first + ALL, focus_fire):
            *before, won = (step.flags["won"][index] for step in steps)
            earned = sum(step.reward[index] for step in steps)
            assert not any(before) and (earned == pytest.approx(2) if won else earned < 1.001)
            assert steps[-1].observation.present[index].any() == won
            outcomes.add(won)
    assert outcomes == {True, False}


def test_one_battle_resets_alone_and_its_seed_repeats_it_in_any_env(smax):
    def observed(reset_second):
        seen, record = smax.reset(ALL, [7, 8, 7, 2**40]), []
        for time in range(12):
            seen = smax.step(focus_fire(seen)).observation
            record.append(seen.state)
            if reset_second and time == 5:
                assert smax.reset(np.array([1]), [9]).obs.shape == (1, 3, *smax.observation_space.shape)
        return np.stack(record, 1)

    plain, disturbed = observed(False), observed(True)
    assert np.array_equal(plain[0], plain[2]) and not np.array_equal(plain[0], plain[1])
    assert [np.array_equal(*pair) for pair in zip(plain, disturbed, strict=True)] == [True, False, True, True]


def test_smax_trains_and_its_win_rate_is_a_share_of_episodes():
    Path("battle.yaml").write_text("{algorithm: qmix, env: smax, env_config: {map_name: 3m, max_steps: 30}}")
    brief = [f"num_envs_per_env_runner={ENVS}", "stop.env_steps=200", "final_evaluation_episodes=4"]
    marl_here("train", "battle.yaml", *brief, "--out", "run")
    scores = json.loads(Path("run/evaluation.json").read_text())
    assert set(lines("run/metrics.jsonl")[-1]["metrics"]) == {"won"}
    assert [each["won"] for each in scores["by_episode"]] == [
        each["episode_return"] > 1.5 for each in scores["by_episode"]
    ]
    only_stop = {"ally_0": {"action_mask": np.arange(8) == STOP}}
    assert marl.load_policy("run").act({"ally_0": np.zeros(75)}, only_stop) == {"ally_0": STOP}


@pytest.mark.parametrize("image", [False, True])
def test_a_soup_pays_20_once_and_the_time_limit_terminates_each_kitchen_by_its_own_clock(image):
    onions, plate, serve = "<x>^x" * 3, "<vx^>^" + "." * 20, "xv>vx"
    recipe = ["^v><.x".index(move) for move in onions + plate + serve]
    with entered(Context(num_envs=2)):
        env = Overcooked(max_steps=len(recipe), image=image)
    env.reset(np.arange(2), [0, 1])
    steps = []
    for time, action in enumerate(recipe):
        steps.append(env.step(np.array([[action, STOP], [STOP, STOP]])))
        if time == 3:
            env.reset(np.array([1]), [2])
    assert sum(step.reward for step in steps).tolist() == [20, 0]
    assert steps[-1].terminated.tolist() == [True, False]
    assert not any(step.terminated.any() for step in steps[:-1]) and not steps[-1].truncated.any()

    seen = np.stack([step.observation.obs[0, 0] for step in steps])
    assert env.observation_space.shape == ((5, 4, 26) if image else (520,))
    assert all(each in env.observation_space for each in seen)
    seen, full, tick = (seen, 255, 13) if image else (seen.reshape(-1, 4, 5, 26).swapaxes(1, 2), 1, 1)
    assert seen[0, 1, 1, 0] == full  # the cook itself
    assert np.unique(seen[:, 2, 0, 20]).tolist() == [tick * left for left in range(20)]  # the pot's timer


def test_no_kitchen_is_higher_than_wide_or_its_layers_would_be_taken_for_its_width(smax):
    layouts = sys.modules["jaxmarl.environments.overcooked"].overcooked_layouts.values()
    assert {image_axes((each["width"], each["height"], 26)) for each in layouts} == {(0, 1)}


def test_jax_stays_on_the_cpu(smax):
    assert sys.modules["jax"].config.jax_platforms == "cpu"


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        (Smax, {"map_name": "2s3"}, "Choose from 3m, 2s3z, .*smacv2_20_units"),
        (Smax, {"map": "3m"}, "env_config.map.*map_name"),
        (Overcooked, {"layout": "ring"}, "Choose from cramped_room, .*coord_ring"),
    ],
)
def test_a_wrong_name_is_refused_with_the_choices(kind, config, message):
    with pytest.raises(ConfigError, match=message):
        kind(**config)


@pytest.mark.parametrize("name", ["smax", "overcooked"])
def test_a_missing_package_is_refused_with_the_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxmarl", None)
    assert "marl-sim[jaxmarl]" in marl_says("train", "cue-matching", f"env={name}", status=2)


def test_rllib_does_not_import_jax_merely_because_it_is_installed():
    shown = run(sys.executable, "-c", "import sys, marl, ray.rllib; print('jax' in sys.modules)")
    assert shown.stdout == "False\n" and "JAX" not in shown.stderr
