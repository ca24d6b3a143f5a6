"""What an episode reports of the flags and numbers in its infos."""

import numpy as np
import pytest
from gymnasium import spaces
from harness import built, config_for, trainer_for

import marl
from marl.envs import BatchedEnv, Observation, Step, parallel_env
from marl.envs.games import CueMatching
from marl.envs.registry import registered
from marl.sampling.rollout import Episode, summarise


class Reporting(CueMatching):
    """Five steps. In every second episode, one agent collides at the second."""

    episodes = 0

    def __init__(self):
        super().__init__(agents=2, steps=5)

    def step(self, actions):
        *results, infos = super().step(actions)
        time, over = self._time, not self.agents
        info = {"won": np.bool_(over), "lost": False, "gap": 10 - time, "metrics": {"near": time > 3}}
        infos = {agent: info | {"own": 1, "own_last": 7} for agent in infos}
        if time == 2 and self.episodes % 2:
            infos["agent_0"]["collision"], infos["agent_1"]["collision"] = True, False
        self.episodes += over
        return *results, infos


def test_a_flag_is_the_share_of_episodes_in_which_it_was_ever_true_and_a_number_has_its_last_value():
    with built(config_for("ppo", Reporting, num_envs_per_env_runner=1, evaluation_duration=4)) as algorithm:
        metrics = algorithm.evaluate()["env_runners"]["metrics"]
    flags = {"won": 1, "lost": 0, "collision": 0.5}
    numbers = {
        "gap": 7,
        "gap_last": 5,
        "near": 0.4,
        "near_last": 1,
        "own": 1,
        "own_last": 7,
        "own_last_last": 7,
    }
    assert metrics == pytest.approx(flags | numbers)


def test_a_runner_that_has_never_seen_a_flag_counts_too():
    hit = Episode("", 0, metrics={"hit": 1, "speed": 3}, flags=frozenset({"hit"}))
    assert summarise([hit, *[Episode("", 0)] * 3])["metrics"] == {"hit": 0.25, "speed": 3}


class Flagging(BatchedEnv):
    """Three steps. An episode with an odd seed is won at the second."""

    possible_agents, observation_space, action_space = ("a",), spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.num_envs = marl.context().num_envs
        self.times, self.seeds = np.zeros((2, self.num_envs), int)

    def reset(self, indices, seeds):
        self.times[indices], self.seeds[indices] = 0, seeds
        return Observation(np.zeros((len(indices), 1, 1)))

    def step(self, actions):
        self.times += 1
        seen, zeros = Observation(np.zeros((self.num_envs, 1, 1))), np.zeros(self.num_envs)
        won = (self.times == 2) & (self.seeds % 2 == 1)
        return Step(seen, zeros, self.times == 3, zeros, {"winning": won}, flags={"won": won})


@pytest.mark.parametrize("settings", [{}, {"env_shard_size": 1}, {"env": "flagging"}])
def test_a_batched_envs_flags_are_shares_of_episodes_too(settings, monkeypatch):
    monkeypatch.setitem(registered, "flagging", lambda config: parallel_env(Flagging))
    with trainer_for("ppo", **{"env": Flagging, "num_envs_per_env_runner": 2} | settings) as trainer:
        metrics = trainer.evaluator.score([1, 2, 4, 6], "none")["metrics"]
    assert metrics == pytest.approx({"won": 1 / 4, "winning": 1 / 12, "winning_last": 0})
