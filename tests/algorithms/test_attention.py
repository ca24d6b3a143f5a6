import numpy as np
import pytest
import torch
from fakes import Spotting
from harness import built, config_for, greedy_return, learn

import marl
from marl.algorithms.nn.attention import AttentionEncoder
from marl.errors import ConfigError

SPOTTING = {"env": "fakes:Spotting", "num_envs_per_env_runner": 8, "gamma": 0.0, "lr": 3e-3}
ATTENDING = SPOTTING | {"model_config": {"attention_dim": 16}}


def test_neither_order_nor_padding_matters():
    def encoder(count):
        return AttentionEncoder(
            [{"entries": [["own", {"shape": [2]}], ["set", {"shape": [count, 3]}]]}],
            8,
            {"normalize_observations": True, "robust_normalization": True},
        )

    def encode(network, rows):
        return network(torch.cat([own, rows.flatten()])[None], None, torch.ones(1, dtype=torch.bool))

    small, large, own, rows = encoder(3), encoder(5), torch.randn(2), torch.randn(3, 3)
    small.update_normalizers(torch.randn(20, 11) + 1, None, torch.ones(20, dtype=torch.bool))
    large.load_state_dict(small.state_dict())
    padded = torch.cat([torch.zeros(1, 3), rows.flip(0), torch.zeros(1, 3)])
    torch.testing.assert_close(encode(large, padded), encode(small, rows))
    assert not encode(small, rows + 1).allclose(encode(small, rows))


@pytest.mark.parametrize("algorithm", ["mappo", "qmix"])
def test_one_set_of_weights_serves_more_agents_and_more_things(algorithm):
    with built(config_for(algorithm, **ATTENDING)) as trained:
        learn(trained, goal=9.5)  # random play earns 2.5
        saved = trained.save_to_path("saved")
    larger = {"agents": 5, "things": 7}
    with built(config_for(algorithm, env_config=larger, **ATTENDING)) as other:
        with pytest.raises(ConfigError, match="another team"):
            other.restore_from_path(saved)
        other.start_from(saved)
        assert greedy_return(other) > 8 and other.env_steps == 0
    env, policy = Spotting(**larger), marl.load_policy(saved)
    seen, earned = env.reset(0)[0], []
    for _ in range(10):
        seen, rewards, *_ = env.step(policy.act(seen))
        earned += rewards.values()
    assert len(earned) == 50 and np.mean(earned) > 0.8


def test_an_observation_without_sets_is_refused():
    with pytest.raises(ConfigError, match=r"a Box of shape \(count, features\)"):
        config_for("ppo", model_config={"attention_dim": 8}).build_algo()
