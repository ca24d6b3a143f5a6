"""What an episode reports of the flags and numbers in its infos."""

import numpy as np
import pytest
from harness import built, config_for

from marl.envs.games import CueMatching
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
