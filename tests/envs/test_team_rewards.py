"""How agents' rewards become a team's, and what is said of rivals."""

import gymnasium
import numpy as np
import pytest
import traps
from fakes import Scripted
from gymnasium import spaces
from harness import built, config_for, group_of, learn, marl_says

import marl
from marl.envs.specs.rewards import RivalryWatch, rivalry
from marl.errors import ConfigError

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


@pytest.mark.parametrize(("b", "mean"), [(0.2, (3 + 0.2) / 2), (0, 3 / 2), (1, 2)])
def test_a_death_does_not_shrink_the_divisor_however_the_agents_are_paid(b, mean):
    assert returns(b_dies_at_once(1, b)) == pytest.approx((mean, 3 + b))


def test_a_shared_reward_counts_once_however_many_are_left():
    assert returns(b_dies_at_once(1, 1), team_reward="shared") == (3, 4)


def test_a_shared_reward_that_differs_is_refused():
    with pytest.raises(ConfigError, match=r"'b' was paid 0\.2 and a teammate 1"):
        returns(b_dies_at_once(1, 0.2), team_reward="shared")


def test_a_newcomer_counts_for_the_whole_episode():
    script = [
        {"a": ([0],)},
        {"a": ([0], 6)},
        {"a": ([0], 0), "b": ([0],)},
        dict.fromkeys("ab", ([0], 1, True)),
    ]
    assert returns(lambda: Scripted(script)) == pytest.approx(((7 + 1) / 2, 8))


@pytest.mark.parametrize("env", [traps.SplitPie, traps.Survive])
def test_agents_learn_to_stay_alive(env):
    with built(config_for("ppo", env, num_envs_per_env_runner=8)) as trained:
        learn(trained, 10, steps=8000)  # random play gets 4 at most
        assert trained.train()["env_runners"]["episode_return_mean"] > 7


class OneNumber(gymnasium.Env):
    observation_space, action_space = spaces.Tuple([BIT] * 3), spaces.Tuple([spaces.Discrete(2)] * 3)

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros((3, 1)), {}

    def step(self, action):
        self.time += 1
        return np.zeros((3, 1)), 2.0, False, self.time == 5, {}


@pytest.mark.parametrize("team_reward", ["mean", "sum", "shared"])
def test_one_number_for_all_counts_once(team_reward):
    assert returns(OneNumber, team_reward=team_reward) == (10, 10)


def test_simple_tags_prey_gets_a_warning_from_check_and_stops_a_run():
    tag = ["cue-matching", "env=mpe2.simple_tag_v4:parallel_env", "algorithm=mappo"]
    assert "gains when 'agent_0' loses" in marl_says("check", *tag)
    said = marl_says("train", *tag, "stop.env_steps=4000", "num_epochs=1", status=2)
    assert "gains when 'agent_0' loses" in said and "allow_competition" in said


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [({"allow_competition": True}, 0), ({"groups": {"all": ["*"]}}, 1), ({"individual_rewards": True}, 0)],
)
def test_rivals_train_on_where_the_file_says_how(settings, warnings, caplog):
    with built(config_for("ppo", traps.Rivals, num_epochs=1, **settings)) as trained:
        assert [trained.train()["training_iteration"] for _ in range(2)] == [1, 2]
    assert caplog.text.count("'hunter' gains when 'prey' loses") == warnings


def test_allies_get_no_warning():
    random, group = np.random.default_rng(0), group_of(spaces.Discrete(2), agents=2)
    noise, hit, turn = random.normal(size=(4000, 2)), random.random(4000) < 0.1, np.arange(4000) % 2
    for rewards in (noise, noise - 5, np.c_[hit, np.full(4000, -0.1)], np.c_[turn, 1 - turn]):
        assert rivalry(group, rewards) is None
    watch, chase = RivalryWatch(group, has_groups=False), np.c_[noise[:, 0] - 5, -noise[:, 0] - 5]
    with pytest.raises(ConfigError, match="gains when"):
        for part in np.split(chase, 40):
            watch.add(part)
