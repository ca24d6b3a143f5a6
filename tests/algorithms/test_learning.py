"""Random play earns 2.5 of 10 on cue matching, and 3.3 with one wrong answer masked."""

import numpy as np
import pytest
import torch
from fakes import Glance, Pictured, Scaled, Scripted
from gymnasium import spaces
from harness import ROOT, built, config_for, greedy_return, learn, played_by

import marl
from marl.algorithms.objectives.q_learning import clipped_gap
from marl.envs.games import CueMatching, TwoStep
from marl.errors import ConfigError

ALGORITHMS = ["qmix", "vdn", "dqn", "ppo", "mappo"]


def eight_envs(algorithm, env="cue-matching", **settings):
    return built(config_for(algorithm, env, num_envs_per_env_runner=8, **settings))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("env", ["cue-matching", "fakes:Masked"])
def test_the_defaults_solve_cue_matching(algorithm, env):
    with eight_envs(algorithm, env) as trained:
        learn(trained, 9.5)


@pytest.mark.parametrize(
    "algorithm",
    ["ppo", *(pytest.param(each, marks=pytest.mark.slow) for each in ("qmix", "vdn", "dqn", "mappo"))],
)
@pytest.mark.parametrize(("env", "goal"), [("fakes:Pictured", 9.5), ("fakes:Recall", 3.8)])
def test_the_defaults_solve_its_image_and_memory_variants(algorithm, env, goal):
    with eight_envs(algorithm, env, recurrent="Recall" in env) as trained:
        learn(trained, goal)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("qmix", "cue-matching", {"groups": {"pair": ["agent_2", "agent_0"], "lone": ["agent_1"]}}),
        ("mappo", "cue-matching", {"groups": {"pair": ["agent_2", "agent_0"], "lone": ["agent_1"]}}),
        ("qmix", "fakes:Masked", {"dueling": True, "n_step": 2, "tau": 0.1, "target_network_update_freq": 0}),
        ("vdn", "cue-matching", {"share_weights": False, "td_lambda": 0.3, "double_q": False}),
        ("mappo", "cue-matching", {"share_weights": False, "recurrent": True}),
        ("ppo", "cue-matching", {"normalize_observations": False, "normalize_values": False}),
        ("ppo", "fakes:Pictured", {"env_config": {"shape": [2, 12, 12]}}),
        (
            "ppo",
            "fakes:Pictured",
            {"env_config": {"shape": [12, 12]}, "model_config": {"conv_filters": [[8, 3, 3]]}},
        ),
    ],
)
@pytest.mark.slow
def test_options_learn_too(algorithm, env, settings):
    with eight_envs(algorithm, env, **settings) as trained:
        learn(trained, 9.5)


@pytest.mark.parametrize(("algorithm", "scale"), [("qmix", 1e4), ("dqn", 1e-3), ("mappo", 1e-3)])
def test_scale_does_not_matter_and_the_normalisers_are_saved(algorithm, scale):

    with eight_envs(algorithm, "fakes:Scaled", env_config={"scale": scale}) as trained:
        learn(trained, 9.5 * scale)
        saved = trained.save_to_path("saved")
    assert played_by(marl.load_policy(saved), Scaled(scale)) > 9 * scale


@pytest.mark.parametrize(
    ("algorithm", "encoder"), [pytest.param("qmix", Glance, marks=pytest.mark.slow), ("ppo", "fakes:Glance")]
)
def test_a_network_of_ones_own(algorithm, encoder):
    network = {"encoder": encoder, "encoder_config": {"cells": 2}}
    with eight_envs(algorithm, "fakes:Pictured", model_config=network) as trained:
        learn(trained, 9.5)
        saved = trained.save_to_path("saved")
        trained.restore_from_path(saved)
    assert played_by(marl.load_policy(saved, encoder=Glance), Pictured()) > 9
    with pytest.raises(ConfigError, match=r"fakes:Glance.*never runs code"):
        marl.load_policy(saved)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [("fakes:Glanse", "Did you mean 'Glance'"), (lambda space: torch.nn.Flatten(0), r"\[batch, features\]")],
)
def test_a_network_that_does_not_fit_is_refused(encoder, message):
    with pytest.raises(ConfigError, match=message):
        config_for("ppo", model_config={"encoder": encoder}).build_algo()


def test_continuous_actions_are_learned_inside_their_box():
    with eight_envs("ppo", "fakes:Pointing") as trained:
        learn(trained, goal=9, steps=12_000)


class TwoDigits(CueMatching):
    """The answer is a binary digit and a ternary one, whose last value is illegal."""

    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 3], start=[0, 5])

    def reset(self, seed=None, options=None):
        return self._masked(super().reset(seed))

    def step(self, actions):
        assert all(low in (5, 6) for _, low in actions.values())
        return self._masked(
            super().step({agent: 2 * high + low - 5 for agent, (high, low) in actions.items()})
        )

    def _masked(self, results):
        return *results[:-1], {agent: {"action_mask": ([1, 1], [1, 1, 0])} for agent in results[0]}


def test_multi_discrete_actions_are_learned_under_their_masks():
    with eight_envs("mappo", TwoDigits) as trained:
        learn(trained, goal=9.5)


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([3] * 9)])
def test_q_learning_refuses_other_actions_and_names_ppo(space):
    marl.register_env("other", lambda _: Scripted([{}], acted={"a": space}, possible="a"))
    with pytest.raises(ConfigError, match="Use ppo"):
        config_for("qmix", "other").build_algo()


def explored_two_step(algorithm, env="two-step"):
    lr = [[0, 1e-3], [4000, 1e-3], [8000, 1e-5]]  # at a constant rate, Adam's steps never let values settle
    return eight_envs(algorithm, env, epsilon=1.0, lr=lr, min_sample_timesteps_per_iteration=8000)


def test_vdn_cannot_represent_the_two_step_game():
    with explored_two_step("vdn") as trained:
        trained.train()
        assert greedy_return(trained) == 7


def test_qmix_learns_the_papers_table_for_the_two_step_game():
    with explored_two_step("qmix") as trained:
        trained.train()
        assert greedy_return(trained) == 8
        (module,) = trained.learner_group.foreach_learner(lambda learner: learner.module["default_policy"])
        module = module.get()
    state = torch.eye(3)[:, None, None].expand(3, 2, 2, 3)  # [state, first action, second action, one-hot]
    rows = {
        "state": state,
        "state_pixels": state[..., :0],
        "present": torch.ones(3, 2, 2, 2, dtype=torch.bool),
    }
    # The mixer takes the widened values. Advantage learning's penalty is then added back.
    actor, seen = module.actor, state[:, 0]
    own = actor.network({"obs": seen, "pixels": seen[..., :0], "present": rows["present"][:, 0, 0]})
    chosen = torch.stack(torch.broadcast_tensors(own[:, 0, :, None], own[:, 1, None, :]), -1)
    mixed = module.objective.mixer(chosen, rows).flatten(1, 2)  # [state, joint action, 1]
    gap, agent_gaps = mixed.amax(1, keepdim=True) - mixed, own.amax(-1)[:, None] - chosen.flatten(1, 2)
    penalty = actor.advantage_learning * clipped_gap(gap, agent_gaps, actor.advantage_clip.item())
    table = ((mixed + penalty + actor.value_offset) * actor.reward_scale.size).view(3, 2, 2).detach()
    np.testing.assert_allclose(
        table, [[[6.93] * 2, [7.92] * 2], [[7, 7], [7, 7]], [[0, 1], [1, 8]]], atol=0.3
    )


class Blind(TwoStep):
    """Only state() tells the branch. Agents see the step, and nothing else."""

    def step(self, actions):
        observations, *rest = super().step(actions)
        return dict.fromkeys(observations, 1), *rest


class Stateless(Blind):
    state = None


@pytest.mark.parametrize("algorithm", ["qmix", "mappo"])
@pytest.mark.parametrize("env", [Blind, Stateless])
def test_the_state_reaches_the_mixer_and_the_critic_and_a_fallback_is_announced(algorithm, env, caplog):
    # Only without the skip connection can the mixer ignore both agents, as branch A needs.
    plain_qmix = {"epsilon": 1.0, "advantage_learning": 0, "mixer_skip": False}
    unmoved = plain_qmix if algorithm == "qmix" else {"entropy_coeff": 10}
    unmoved["lr"] = [[0, 1e-3], [5000, 1e-3], [8000, 1e-5]]  # so that the values settle
    with eight_envs(algorithm, env, min_sample_timesteps_per_iteration=8000, **unmoved) as trained:
        trained.train()
        (module,) = trained.learner_group.foreach_learner(lambda learner: learner.module["default_policy"])
        actor, objective = module.get().actor, module.get().objective
    assert ("joined observations" in caplog.text) == (env is Stateless)
    seen = torch.eye(3)[[1, 1], None].expand(2, 2, 3)  # at the second step, in either branch
    rows = {"obs": seen, "pixels": seen[..., :0], "memory": seen[..., :0], "present": seen[..., 1] > 0}
    rows |= {"state": torch.eye(3)[1:], "state_pixels": torch.zeros(2, 0)}
    if algorithm == "qmix":
        values = objective.mixer(actor.network(rows)[..., 0], rows)[:, 0] + actor.value_offset
        expected = [7, 0]  # for the first action of both
    else:
        values, expected = objective.return_normalizer.undo(objective._value(rows))[:, 0], [7, 2.5]
    values = values * actor.reward_scale.size
    assert values.tolist() == pytest.approx(expected if env is Blind else [np.mean(expected)] * 2, abs=1)


# With a termination at step 5, one value serves all five steps: V = 1 + 0.9 x 0.8 x V.
@pytest.mark.parametrize(("both", "value"), [(False, 10), (True, 1 / 0.28)])
def test_a_truncation_is_bootstrapped_and_a_termination_wins(both, value):
    settings = {
        "gamma": 0.9,
        "target_network_update_freq": 50,
        "lr": [[0, 0.003], [4000, 1e-4]],
        "env_config": {"both": both},
    }
    with eight_envs("dqn", "fakes:Endless", **settings) as trained:
        for _ in range(5):
            trained.train()
        scores = trained.get_module().forward_inference({"obs": torch.zeros(1, 1, 5)})["action_dist_inputs"]
    assert scores.max().item() == pytest.approx(value, abs=0.4)


@pytest.mark.parametrize(("both", "value"), [(False, 10), (True, 1 / 0.28)])
def test_the_critic_bootstraps_alike(both, value):
    settings = {"gamma": 0.9, "lambda": 0, "train_batch_size_per_learner": 100, "env_config": {"both": both}}
    with eight_envs("ppo", "fakes:Endless", min_sample_timesteps_per_iteration=8000, **settings) as trained:
        trained.train()
        (module,) = trained.learner_group.foreach_learner(lambda learner: learner.module["default_policy"])
    seen, objective = torch.zeros(1, 1, 5), module.get().objective
    rows = {"obs": seen, "pixels": seen[..., :0], "memory": seen[..., :0], "present": seen[..., 0] == 0}
    assert objective.return_normalizer.undo(objective._value(rows)).item() == pytest.approx(value, abs=0.4)


@pytest.mark.slow
def test_values_do_not_diverge_at_the_time_limit_of_a_short_drifting_episode(monkeypatch):
    # Every reward is negative. Long traces lean on the value after the limit: unshrunk, it ends near +50.
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    settings = {"num_envs_per_env_runner": 32, "td_lambda": 0.9, "correct_traces": False, "seed": 1}
    with built(config_for("qmix", "races.spread:Spread", **settings)) as trained:
        while trained.env_steps < 20_000:
            result = trained.train()
    assert -100 < result["learners"]["default_policy"]["q_mean"] < -50
    assert result["env_runners"]["episode_return_mean"] > -23  # random play earns -26.6
