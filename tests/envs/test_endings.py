"""Last observations that are bad, and agents that come back."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from harness import batch_of, built, config_for, play
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from marl.envs import BatchedEnv, Observation, Step

ANY = spaces.Box(-np.inf, np.inf, (1,))


class Crashing(gymnasium.Env):
    """Its second step costs 50, and ends on `last`."""

    observation_space, action_space = ANY, spaces.Discrete(2)

    def __init__(self, last, cut):
        self.last, self.cut = last, cut

    def reset(self, seed=None, options=None):
        self.time = 0
        return [0.0], {}

    def step(self, action):
        self.time += 1
        if self.time == 1:
            return [1.0], 1, False, False, {}
        return self.last, -50, not self.cut, self.cut, {}


class BatchedCrashing(BatchedEnv):
    observation_space, action_space, possible_agents, num_envs = ANY, spaces.Discrete(2), ("a",), 1

    def __init__(self, last, cut):
        self.env = Crashing(last, cut)

    def reset(self, indices, seeds):
        return Observation(np.array([[self.env.reset()[0]]]), np.zeros((1, 1)))

    def step(self, actions):
        seen, reward, *flags, _ = self.env.step(0)
        return Step(Observation(np.array([[seen]]), np.array([seen])), [reward], *([flag] for flag in flags))


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    ("env", "last"), [(Crashing, [np.nan]), (Crashing, None), (Crashing, []), (BatchedCrashing, [np.nan])]
)
def test_a_penalty_survives_a_bad_last_observation(env, last, cut):
    config = config_for("mappo", env, env_config={"last": last, "cut": cut})
    with built(config) as trained:
        (rollout,) = trained.env_runner_group.local_env_runner.sample(num_timesteps=10)
        assert not trained.event_log.counts
    stream = rollout.streams["default_policy"]
    assert [episode.get_return() for episode in rollout.episodes] == [-49] * 5
    assert stream["reward"][stream["acted"]].tolist() == [1, -50] * 5
    assert np.isfinite(stream["obs"]).all() and np.isfinite(stream["state"]).all()
    assert stream["terminated"].sum() == 5 * (not cut)


class Respawning(MultiAgentEnv):
    """`b` is done at step 1. At step 2 it is `gone`, `flagged` as alive, or only `shown`."""

    def __init__(self, way):
        super().__init__()
        self.way, self.possible_agents, self.acted = way, ["a", "b"], []
        self.observation_space, self.action_space = ANY, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"a": [0], "b": [0]}, {}

    def step(self, actions):
        self.acted.append("".join(actions))
        time = len(self.acted)
        seen = {"a": [0]} if (time, self.way) == (2, "gone") else {"a": [0], "b": [0]}
        flags = {"b": time == 1} if time == 1 or self.way == "flagged" else {}
        return seen, {}, flags | {"__all__": False}, {"__all__": False}, {}


@pytest.mark.parametrize(
    ("way", "acted"), [("gone", "ab a a ab"), ("flagged", "ab a ab ab"), ("shown", "ab a a a")]
)
def test_an_agent_that_respawns_acts_again(way, acted, caplog):
    env = Respawning(way)
    with batch_of(lambda: env) as envs:
        play(envs, 4)
    assert env.acted == acted.split() and caplog.text.count("still observed") == (way == "shown")
