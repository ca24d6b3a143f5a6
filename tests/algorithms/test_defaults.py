"""Defaults that are chosen during a run, and settings that hold them fixed."""

import pickle

import pytest
import small_games as games
from gymnasium import spaces
from harness import built, config_for, group_of

from marl.algorithms.nn.actors import QActor
from marl.config.algorithm_settings import QSettings
from marl.errors import ConfigError


@pytest.mark.parametrize(
    ("settings", "gamma"),
    [
        ({"env_config": {"cut": False}}, 0.99),
        ({}, 0.95),
        ({"gamma": 0.99}, 0.99),
    ],
)
def test_the_discount_follows_a_time_limit_unless_it_is_given(settings, gamma):
    with built(config_for("dqn", games.Cues, training_intensity=1, **settings)) as trained:
        assert trained.train()["learners"]["default_policy"]["gamma"] == pytest.approx(gamma)


@pytest.mark.parametrize(("length", "gamma"), [(100, 0.98), (1000, 0.99)])
def test_the_horizon_is_half_of_an_episode_that_is_cut(length, gamma):
    assert QSettings().discount(1 / length) == pytest.approx(gamma)


@pytest.mark.parametrize(
    ("given", "rewarded", "epsilon"),
    [(None, 0, 0.3), (None, 5000, 0.15), (None, 50_000, 0.05), (0.1, 0, 0.1)],
)
def test_rare_rewards_keep_exploration_up_unless_it_is_given(given, rewarded, epsilon):
    settings = QSettings(epsilon=given)
    actor = QActor(group_of(spaces.Discrete(2)), settings.architecture(), settings)
    actor.reward_scale.count += rewarded
    assert actor.epsilon(100_000) == pytest.approx(epsilon)


def test_batches_grow_and_targets_slow_down_unless_they_are_given():
    free, held = QSettings(), QSettings(train_batch_size_per_learner=128, target_network_update_freq=50)
    assert [free.batch_size(steps) for steps in (0, 10**5, 10**6)] == [128, 256, 512]
    assert [free.target_updates(steps) for steps in (0, 10**6)] == [(0, 0.1), (0, 0.01)]
    assert (held.batch_size(10**6), held.target_updates(10**6)) == (128, (50, 1))
    assert QSettings(tau=0.5).target_updates() == (200, 0.5)


def test_a_config_shows_numbers_for_them_and_its_copies_still_leave_them_open():
    config = config_for("qmix")
    assert (config.gamma, config.train_batch_size_per_learner, config.sequence_length) == (0.99, 128, 8)
    rebuilt = type(config)().update_from_dict(config.to_dict())
    for each in (config.copy(), rebuilt, pickle.loads(pickle.dumps(config))):
        settings = each.settings()
        assert settings.gamma is settings.train_batch_size_per_learner is settings.epsilon is None
    assert config.training(gamma=config.gamma).settings().gamma == 0.99


@pytest.mark.parametrize(("fragment", "warned"), [(16, True), (None, False)])
def test_a_fragment_that_cuts_ppos_sequences_is_announced(fragment, warned, caplog):
    settings = {"recurrent": True, "sequence_length": 48, "num_envs_per_env_runner": 32}
    with built(config_for("ppo", rollout_fragment_length=fragment, **settings)) as trained:
        assert trained.config.settings().fragment_length == (fragment or 48)
    assert ("sequence_length" in caplog.text) == warned


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [("cue-matching", {"recurrent": True}, "frame_stack"), ("unbounded", {}, "needs bounds")],
)
def test_masac_refuses_what_it_cannot_learn(env, settings, message):
    class Unbounded(games.Pointing):
        def action_space(self, agent):
            return spaces.Box(0, float("inf"), (1,))

    with pytest.raises(ConfigError, match=message):
        config_for("masac", Unbounded if env == "unbounded" else env, **settings).build_algo()
