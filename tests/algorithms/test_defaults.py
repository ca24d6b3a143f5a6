"""Defaults are what config.yaml says, and typing one changes nothing."""

import pickle

import numpy as np
import pytest
import small_games as games
import torch
import traps
from gymnasium import spaces
from harness import built, config_for, group_of, learn, random_stream

from marl.algorithms.nn.actors import StochasticActor
from marl.algorithms.objectives.ppo import MAPPOObjective, PPOObjective
from marl.config.algorithm_settings import BATCH_SIZES, SETTINGS, TAU, PPOSettings, QSettings
from marl.errors import ConfigError
from marl.rllib.config import DEPENDENT


def test_the_discount_does_not_follow_a_time_limit():
    with built(config_for("dqn", games.Cues, training_intensity=1)) as trained:
        assert trained.train()["learners"]["default_policy"]["gamma"] == 0.99


@pytest.mark.slow
def test_a_late_reward_is_worth_waiting_for():
    with built(config_for("dqn", traps.Invest, num_envs_per_env_runner=8)) as trained:
        learn(trained, 2.5, steps=20_000)  # the early one is 1, and random play gets 1.75


def test_epsilon_does_not_follow_the_rewards():
    with built(config_for("dqn")) as trained:
        actor = trained.get_module().actor
    assert actor.reward_scale.count == 0 and actor.epsilon(100_000) == 0.05


@pytest.mark.parametrize(
    ("given", "temperature"),
    [
        ({}, 0.001),
        ({"epsilon": [[0, 1], [10_000, 0.05]]}, 0.001),
        ({"epsilon": 0}, 0),
        ({"epsilon": 0, "temperature": 0.5}, 0.5),
        ({"temperature": 0}, 0),
    ],
)
def test_the_temperature_is_recorded_and_is_off_beside_an_epsilon_of_ones_own(given, temperature):
    assert QSettings(**given).to_json()["temperature"] == temperature


@pytest.mark.parametrize(
    ("given", "every", "tau"),
    [
        ({}, 0, TAU),
        ({"target_network_update_freq": 0}, 0, TAU),
        ({"tau": 0.005}, 0, 0.005),
        ({"tau": 1}, 200, 1),
        ({"target_network_update_freq": 50}, 50, 1),
        ({"target_network_update_freq": 50, "tau": 0.5}, 50, 0.5),
    ],
)
def test_target_updates_are_recorded_and_never_become_a_copy_after_each_update(given, every, tau):
    recorded = QSettings(**given).to_json()
    assert (recorded["target_network_update_freq"], recorded["tau"]) == (every, tau)


@pytest.mark.parametrize("algorithm", ["qmix", "dqn", "ppo", "masac"])
def test_typing_any_default_or_null_changes_nothing(algorithm):
    def in_use(**given):
        config = config_for(algorithm, **given)
        read = {key: getattr(config, key) for key in DEPENDENT.keys() & SETTINGS[algorithm].fields()}
        return config.settings().to_json() | read

    defaults = in_use()
    for key, value in [*defaults.items(), ("gamma", None), ("train_batch_size_per_learner", None)]:
        assert in_use(**{key: value}) == defaults, key


@pytest.mark.parametrize(
    ("algorithm", "given", "key", "value"),
    [
        ("qmix", {"mixer": "torch.nn:Identity"}, "advantage_learning", 0.8),
        ("qmix", {"mixer": "VDN"}, "advantage_learning", 0.95),
        ("qmix", {"input": "demos"}, "epsilon", [[0, 0.2], [10_000, 0.05]]),
        ("masac", {"input": "demos"}, "n_step", 1),
        ("masac", {}, "n_step", 2),
        ("ppo", {"self_play": True}, "num_epochs", 2),
    ],
)
def test_a_default_follows_other_settings_in_python_as_in_a_file(algorithm, given, key, value):
    config = config_for(algorithm, **given)
    from_file = SETTINGS[algorithm].check(given)
    assert getattr(config.settings(), key) == getattr(from_file, key) == value
    rebuilt = type(config)().update_from_dict(config.to_dict())
    assert getattr(rebuilt.settings(), key) == value


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_python_configs_leave_open_every_default_that_follows_other_settings(algorithm):
    given = {"mixer": "torch.nn:Identity", "input": "demos", "self_play": True}
    followers = SETTINGS[algorithm].with_defaults(given).keys() - given.keys() - {"model_config"}
    assert followers <= DEPENDENT.keys()


@pytest.mark.parametrize(
    "given", [{"tau": 0}, {"tau": [[0, 1], [9, 0]]}, {"train_batch_size_per_learner": [[0, 1.5]]}]
)
def test_a_schedule_that_cannot_be_followed_is_refused(given):
    with pytest.raises(ConfigError, match=next(iter(given))):
        QSettings.check(given)


def test_a_configs_copies_leave_dependent_defaults_open():
    config = config_for("qmix")
    assert (config.gamma, config.train_batch_size_per_learner, config.sequence_length) == (
        0.99,
        BATCH_SIZES,
        8,
    )
    rebuilt = type(config)().update_from_dict(config.to_dict())
    for each in (config.copy(), rebuilt, pickle.loads(pickle.dumps(config))):
        assert each.training(n_step=3, recurrent=True).td_lambda == 0 and each.sequence_length == 64


def test_a_config_is_checked_again_only_after_a_change_even_in_place():
    config = config_for("qmix", env_config={"agents": 2})
    assert config.settings() is config.settings()
    (copy := config.copy()).env_config["agents"] = 3
    assert (config.settings().env_config, copy.settings().env_config) == ({"agents": 2}, {"agents": 3})
    config.td_lambda = 0.6  # its default, which now no longer follows n_step
    with pytest.raises(ConfigError, match="n_step and td_lambda"):
        config.training(n_step=3).settings()
    config.td_lambda = None
    assert config.td_lambda == config.settings().trace_decay == 0
    assert config.training(train_batch_size_per_learner=None).train_batch_size_per_learner == BATCH_SIZES


@pytest.mark.parametrize(
    ("key", "setting", "scaled"),
    [
        ("train_batch_size", "train_batch_size_per_learner", 32),
        ("train_batch_size_per_learner", "train_batch_size_per_learner", 32),
        ("num_epochs", "num_epochs", 4),
        ("lambda", "lambda_", 0.72),
        ("entropy_coeff", "entropy_coeff", 0.008),
        ("gamma", "gamma", 0.792),
    ],
)
def test_a_scheduler_finds_the_value_in_use_and_its_change_is_taken(key, setting, scaled):
    config = config_for("ppo").training(train_batch_size=40)
    values = config.to_dict()
    values[key] = type(values[key])(values[key] * 0.8)
    assert getattr(type(config)().update_from_dict(values).settings(), setting) == pytest.approx(scaled)


@pytest.mark.parametrize(("pay", "spread"), [(0, (0, 0.2)), (1, (0.99, 1.01))])
def test_ppo_leaves_the_critics_noise_small_in_a_batch_with_no_reward(pay, spread):
    group, settings = group_of(spaces.Discrete(2)), PPOSettings()
    actor = StochasticActor(group, settings.architecture())
    objective = PPOObjective(actor, group, settings)
    objective.return_normalizer.scale.fill_(100)  # its values are near 0, as after many such batches
    stream = {name: torch.from_numpy(column) for name, column in random_stream(group, 200).items()}
    rows = objective.prepare(actor, stream | {"reward": pay * stream["reward"]})
    assert spread[0] < rows["advantage"][rows["present"] & rows["acted"]].square().mean().sqrt() < spread[1]


@pytest.mark.parametrize(
    ("kind", "obs_size", "given", "widths"),
    [
        (PPOObjective, 32, {}, [64, 64]),
        (PPOObjective, 33, {}, [128, 128]),
        (MAPPOObjective, 28, {}, [128, 128]),  # with a state of 5
        (MAPPOObjective, 28, {"min_critic_width": 0}, [64, 64]),
        (MAPPOObjective, 28, {"model_config": {"fcnet_hiddens": [256, 32]}}, [256, 128]),
    ],
)
def test_ppos_critic_is_sized_to_its_inputs(kind, obs_size, given, widths):
    group, settings = group_of(spaces.Discrete(2), obs_size=obs_size), PPOSettings(**given)
    actor = StochasticActor(group, settings.architecture())
    critic = kind(actor, group, settings).critic
    assert [critic.first.out_features, critic.head.in_features] == widths
    assert actor.network.head.in_features == settings.network.fcnet_hiddens[-1]


def test_a_parameter_with_no_gradient_does_not_move():
    settings = {"model_config": {"encoder": "traps:Freezing"}, "train_batch_size_per_learner": 256}
    with built(config_for("ppo", min_sample_timesteps_per_iteration=0, **settings)) as trained:
        gains = []
        for frozen in (False, True, True):
            traps.Freezing.frozen = frozen
            trained.train()
            gains.append(trained.get_module().actor.network.encoder.module.gain.detach().numpy())
    assert (gains[0] != 1).all() and np.array_equal(gains[0], gains[2])


@pytest.mark.parametrize("apart", [False, True])
def test_masacs_critic_uses_the_users_encoder(apart):
    class Unlike(games.Cues):
        def observation_space(self, agent):
            return spaces.Box(0, 1, (5, 1) if apart and agent == "agent_0" else (5,))

        def observe(self, agents):
            return {a: x.reshape(self.observation_space(a).shape) for a, x in super().observe(agents).items()}

    traps.Freezing.frozen = False
    settings = {"model_config": {"encoder": "traps:Freezing"}, "share_weights": not apart}
    with built(config_for("masac", Unlike, training_intensity=2, **settings)) as trained:
        trained.train()
        weights = trained.get_state()["learner_group"]["learner"]["rl_module"]["default_policy"]
    gains = [each for key, each in weights.items() if key.startswith("objective.critic") and "gain" in key]
    assert len(gains) == (3 if apart else 1) and all((each != 1).any() for each in gains)


@pytest.mark.parametrize(
    ("low", "high", "first"), [(0, np.inf, 1), (-np.inf, -50, -51), (-5, np.inf, 0), (-np.inf, np.inf, 0)]
)
def test_a_new_policy_starts_inside_a_lone_bound(low, high, first):
    actor = StochasticActor(group_of(spaces.Box(low, high, (1,))), PPOSettings().architecture())
    assert actor.network.head.bias.tolist() == [first]


@pytest.mark.slow
def test_a_throttle_with_a_floor_and_no_ceiling_is_learned():
    with built(config_for("ppo", traps.Throttle, num_envs_per_env_runner=8)) as trained:
        learn(trained, 4.7, steps=20_000)  # at the floor, where it used to stick, it gets 4.38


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
