from unittest import mock

import numpy as np
import pytest
from harness import batch_of, built, config_for, greedy_return

from marl.devices.context import TRAINING_SEEDS, Context, entered
from marl.envs.vmas import Vmas
from marl.errors import ConfigError


def test_one_env_resets_alone_and_by_its_seed():
    with batch_of(lambda: Vmas("simple_spread", max_steps=2), 3) as envs:
        envs.reset(np.arange(3), [1, 2, 3])
        actions = np.ones((3, 3, 1), int)
        assert not envs.step(actions).truncated.any()
        first, other, again = (envs.reset(np.array([1]), [seed]).obs for seed in (7, 8, 7))
        assert np.array_equal(first, again) and not np.array_equal(first, other)
        step = envs.step(actions)
    assert step.truncated.tolist() == [True, False, True] and not step.terminated.any()


def under_way(envs=12):
    with entered(Context(num_envs=envs)):
        env = Vmas("navigation", max_steps=3, n_agents=2)
    env.reset(np.arange(envs), range(envs))
    env.step(np.ones((envs, 2), int))
    return env


def test_many_envs_reset_as_a_batch_and_the_others_go_on():
    env, left_alone, fresh, actions = under_way(), under_way(), under_way(), np.full((12, 2), 3)
    with mock.patch.object(type(env._env), "reset_at", side_effect=AssertionError("one at a time")):
        starts = env.reset(np.arange(2, 12), range(50, 60)).obs
    assert np.array_equal(starts, fresh.reset(np.arange(12), range(50, 62)).obs[2:])
    for _ in range(2):
        step, old, new = (each.step(actions) for each in (env, left_alone, fresh))
        for rows, twin in ((slice(2), old), (slice(2, 12), new)):
            assert np.allclose(step.observation.obs[rows], twin.observation.obs[rows])
            assert np.allclose(step.reward[rows], twin.reward[rows])
    assert step.truncated.tolist() == [True] * 2 + [False] * 10


def test_a_scenario_with_state_outside_its_rows_resets_env_by_env():
    env, twin = under_way(), under_way()
    env._env.scenario.visits = [0] * 12
    env.reset(np.arange(10), range(10))
    env._env.scenario.visits[3] += 1
    assert np.array_equal(env.reset(np.arange(10), range(10)).obs[5], twin.reset(np.array([5]), [5]).obs[0])


def test_an_evaluation_episode_follows_its_seed_whichever_envs_reset_with_it():
    env, seeds = under_way(), range(TRAINING_SEEDS, TRAINING_SEEDS + 12)
    in_batch = env.reset(np.arange(12), seeds).obs[7]
    assert np.array_equal(in_batch, env.reset(np.array([0]), [seeds[7]]).obs[0])
    assert np.array_equal(in_batch, env.reset(np.arange(12), [*range(11), seeds[7]]).obs[11])


def test_mappo_learns_to_navigate():
    scene = {"scenario": "navigation", "n_agents": 2, "collisions": False, "max_steps": 25}
    settings = {"env_config": scene | {"continuous_actions": True}, "num_envs_per_env_runner": 64}
    with built(config_for("mappo", "vmas", gamma=0.9, evaluation_duration=64, **settings)) as trained:
        for _ in range(12):
            trained.train()
        assert greedy_return(trained) > 1  # the distance gained on their goals; at random it is about 0


@pytest.mark.parametrize(
    ("scenario", "message"), [("nowhere", "nowhere"), ("simple_tag", "must share one Box")]
)
def test_what_cannot_be_played_is_refused(scenario, message):
    with pytest.raises(ConfigError, match=message):
        Vmas(scenario)
