import numpy as np
import pytest
from harness import batch_of, built, config_for, greedy_return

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
