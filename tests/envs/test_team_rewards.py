"""How agents' rewards become a team's, and what is said of rivals."""

import gymnasium
import numpy as np
import pytest
from fakes import Scripted
from gymnasium import spaces
from harness import built, config_for, group_of, marl_says

import marl
from marl.envs.specs.rewards import RivalryWatch, rivalry

BIT = spaces.Box(0, 1, (1,))


def returns(make, **settings):
    marl.register_env("paid", lambda _: make())
    with built(config_for("ppo", "paid", evaluation_duration=2, **settings)) as trained:
        found = trained.evaluate()["env_runners"]
    return found["episode_return_mean"], found["episode_summed_return_mean"]


def b_dies_at_once(a, b):
    script = [
        {"a": ([0],), "b": ([0],)},
        {"a": ([0], a), "b": ([0], b, True)},
        {"a": ([0], a)},
        {"a": ([0], a, True)},
    ]
    return lambda: Scripted(script)  # `c` never joins, and is not counted


@pytest.mark.parametrize(("b", "mean"), [(0.2, (3 + 0.2) / 2), (0, 3 / 2), (1, 3)])
def test_a_death_does_not_shrink_the_divisor_and_a_shared_reward_counts_once(b, mean):
    assert returns(b_dies_at_once(1, b)) == pytest.approx((mean, 3 + b))


class OneNumber(gymnasium.Env):
    observation_space, action_space = spaces.Tuple([BIT] * 3), spaces.Tuple([spaces.Discrete(2)] * 3)

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros((3, 1)), {}

    def step(self, action):
        self.time += 1
        return np.zeros((3, 1)), 2.0, False, self.time == 5, {}


@pytest.mark.parametrize("team_reward", ["mean", "sum"])
def test_one_number_for_all_counts_once(team_reward):
    assert returns(OneNumber, team_reward=team_reward) == (10, 10)


def test_simple_tags_prey_gets_a_warning_from_check_and_from_train(caplog):
    tag = ["cue-matching", "env=mpe2.simple_tag_v4:parallel_env", "algorithm=mappo"]
    assert "gains when 'agent_0' loses" in marl_says("check", *tag)
    marl_says("train", *tag, "stop.env_steps=4000", "num_epochs=1", "final_evaluation_episodes=0")
    assert caplog.text.count("gains when 'agent_0' loses") == 1


def test_allies_get_no_warning():
    random, group = np.random.default_rng(0), group_of(spaces.Discrete(2), agents=2)
    noise, hit, turn = random.normal(size=(4000, 2)), random.random(4000) < 0.1, np.arange(4000) % 2
    for rewards in (noise, noise - 5, np.c_[hit, np.full(4000, -0.1)], np.c_[turn, 1 - turn]):
        assert rivalry(group, rewards) is None
    watch, chase = RivalryWatch(group), np.c_[noise[:, 0] - 5, -noise[:, 0] - 5]
    assert sum(watch.add(part) is not None for part in np.split(chase, 40)) == 1
