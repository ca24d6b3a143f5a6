"""Random play earns 2.5 of 10 on cue matching, and 3.3 with one wrong answer masked."""

import pytest
import torch
from harness import built, config_for, greedy_return, learn

from marl.errors import ConfigError

ALGORITHMS = ["qmix", "vdn", "dqn", "ppo", "mappo"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_defaults_learn(algorithm):
    with built(config_for(algorithm)) as trained:
        learn(trained, goal=9.5, within=15_000)


@pytest.mark.parametrize("algorithm", ["qmix", "mappo"])
@pytest.mark.parametrize(
    ("env", "settings", "goal"),
    [
        ("fakes:Masked", {}, 9.5),
        ("fakes:Recall", {"recurrent": True}, 3.7),
        ("cue-matching", {"groups": {"pair": ["agent_2", "agent_0"], "lone": ["agent_1"]}}, 9.5),
    ],
)
def test_variants_are_learned(algorithm, env, settings, goal):
    with built(config_for(algorithm, env, num_envs_per_env_runner=8, **settings)) as trained:
        learn(trained, goal, within=30_000)


def test_continuous_actions_are_learned_inside_their_box():
    with built(config_for("ppo", "fakes:Pointing", num_envs_per_env_runner=8)) as trained:
        learn(trained, goal=9, within=30_000)


def test_q_learning_refuses_continuous_actions_and_names_ppo():
    with pytest.raises(ConfigError, match="Use ppo"):
        config_for("qmix", "Pendulum-v1").build_algo()


@pytest.mark.parametrize(("algorithm", "expected"), [("qmix", 8), ("vdn", 7)])
def test_only_qmix_can_represent_the_two_step_game(algorithm, expected):
    with built(config_for(algorithm, "two-step", epsilon=1.0, num_envs_per_env_runner=8)) as trained:
        for _ in range(5):
            trained.train()
        assert greedy_return(trained) == expected


# With a termination at step 5, one value serves all five steps: V = 1 + 0.9 x 0.8 x V.
@pytest.mark.parametrize(("both", "value"), [(False, 10), (True, 1 / 0.28)])
def test_a_truncation_is_bootstrapped_and_a_termination_wins(both, value):
    settings = {
        "gamma": 0.9,
        "target_network_update_freq": 50,
        "lr": [[0, 0.003], [4000, 1e-4]],
        "env_config": {"both": both},
    }
    with built(config_for("dqn", "fakes:Endless", **settings)) as trained:
        for _ in range(5):
            trained.train()
        scores = trained.get_module().forward_inference({"obs": torch.zeros(1, 1, 5)})["action_dist_inputs"]
    assert scores.max().item() == pytest.approx(value, abs=0.4)
