import numpy as np
from harness import batch_of, built, config_for, learn
from pettingzoo.classic import connect_four_v3

import marl


def test_only_the_mover_is_present_and_the_loser_is_paid_too():
    with batch_of(connect_four_v3.env) as batch:
        obs_batch = batch.reset(np.array([0]), [0])
        for turn in range(7):  # the first player fills column 0, and the second column 1
            assert (
                obs_batch.present.tolist() == [[turn % 2 == 0, turn % 2 == 1]] and obs_batch.obs.sum() == turn
            )
            step = batch.step(np.array([[[0], [1]]]))
            obs_batch = step.obs_batch
        assert step.terminated[0] and step.reward.tolist() == [[1, -1]]
        batch.reset(np.array([0]), [0])
        masks = [batch.step(np.zeros((1, 2, 1))).obs_batch.action_mask for _ in range(6)]
    assert masks[-1][0, 0, 0].tolist() == [False] + [True] * 6  # the column is full


def test_connect_four_is_learned_from_the_second_seat_and_the_policy_plays_it():
    sides = {"groups": {"them": "player_0", "us": "player_1"}, "fixed_groups": {"them": "random"}}
    config = config_for("ppo", "pettingzoo.classic.connect_four_v3:env", num_envs_per_env_runner=8, **sides)
    with built(config.update_from_dict({"evaluation_duration": 100})) as trained:
        learn(trained, 0.5, steps=10_000)  # random play earns -0.1
        policy = marl.load_policy(trained.save_to_path("saved"))
    (env := connect_four_v3.env()).reset(seed=0)
    env.step(3)
    assert env.action_space("player_1").contains(policy.act({"player_1": env.last()[0]})["player_1"])
