"""Rewards, flags and infos in the shapes that envs return."""

import gymnasium
import numpy as np
import pytest
import torch
from fakes import Scripted
from gymnasium import spaces
from harness import batch_of, play
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from marl.envs import BatchedEnv, Observation, Step
from marl.envs.adapters.metrics import MOST_NAMES, MetricReader
from marl.errors import ConfigError, EnvError

TWO = spaces.Discrete(2)


class Pair(gymnasium.Env):
    observation_space = action_space = spaces.Tuple([TWO, TWO])

    def __init__(self, *steps):
        self.steps, self.received = iter(steps), []

    def reset(self, seed=None):
        return (0, 1), {}

    def step(self, actions):
        self.received.append(actions)
        return (1, 0), *next(self.steps)


class Keyed(Pair):
    observation_space = action_space = spaces.Dict(agent_0=TWO, agent_1=TWO)

    def reset(self, seed=None):
        return {"agent_0": 0, "agent_1": 1}, {}

    def step(self, actions):
        assert len(actions) == 2
        return {"agent_0": 1, "agent_1": 0}, *next(self.steps)


class RLlibPair(Keyed, MultiAgentEnv):
    pass


class ZooPair(Scripted):
    def __init__(self, *steps):
        super().__init__([], {"agent_0": TWO, "agent_1": TWO}, possible=["agent_0", "agent_1"])
        self.steps, self.agents = iter(steps), self.possible_agents

    reset, step = Keyed.reset, Keyed.step


KINDS = pytest.mark.parametrize("kind", [Pair, Keyed, RLlibPair, ZooPair])


def one_step(kind, *results, **options):
    with batch_of(lambda: kind(results), **options) as batch:
        return play(batch, 1)[1][0]


def by_agent(first, second):
    return {"agent_0": first, "agent_1": second}


@KINDS
@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (2, [2, 2]),
        ([2.0], [2, 2]),
        (np.array([[1], [3]]), [1, 3]),
        (torch.tensor([1.0, 3.0], requires_grad=True), [1, 3]),
        ([torch.ones(1), np.float16(3)], [1, 3]),
        (by_agent([1], torch.tensor(3)), [1, 3]),
        (by_agent(True, None), [1, 0]),
        ({"__all__": 2}, [2, 2]),
    ],
)
def test_rewards(kind, reward, expected):
    assert one_step(kind, reward, False, False, {}).reward.tolist() == [expected]


@KINDS
@pytest.mark.parametrize(
    ("results", "ended"),
    [
        ((np.True_, None, None), "terminated"),
        ((np.ones((2, 1)), [0, 0], [{}, {}]), "terminated"),
        ((torch.zeros(2), torch.ones(2, dtype=torch.bool), {}), "truncated"),
        ((by_agent([False], np.zeros(1)), by_agent([False], 0), {}), None),
        (([True, False], [False, True], {}), "truncated"),
        ((True, {}), "terminated"),
        (({"__all__": True}, {}, {}), "terminated"),
        (({}, {"__all__": True}, {}), "truncated"),
        ((True, {"TimeLimit.truncated": False}), "terminated"),
        ((True, {"TimeLimit.truncated": True}), "truncated"),
        (([True, True], [{"TimeLimit.truncated": True}] * 2), "truncated"),
    ],
)
def test_flags(kind, results, ended):
    step = one_step(kind, 0, *results)
    assert (step.terminated[0], step.truncated[0]) == (ended == "terminated", ended == "truncated")


@KINDS
@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"speed": np.float32(2), "won": True, "name": "x", "path": np.zeros(3)}, {"speed": 2, "won": 1}),
        ([{"speed": 1}, {"speed": torch.tensor(3), "fuel": np.ones(1)}], {"speed": 2, "fuel": 1}),
        (by_agent({"metrics": {"speed": 1}, "speed": 9}, None), {"speed": 1}),
        (by_agent({"speed": np.nan}, {"speed": 4}) | {"positions": np.zeros(3)}, {"speed": 4}),
        ({"metrics": {"speed": 5}}, {"speed": 5}),
        ({"space": TWO, "time_to_crash": np.inf}, {}),
    ],
)
def test_numbers_in_infos_are_metrics(kind, info, expected):
    assert {name: each[0] for name, each in one_step(kind, 0, False, False, info).metrics.items()} == expected


def test_ever_new_names_in_infos_are_bounded(caplog):
    reader = MetricReader()
    names = {name for car in range(2 * MOST_NAMES) for name in reader.read({"a": {f"car_{car}": 1}})}
    assert len(names) == MOST_NAMES and caplog.text.count("not reported") == 1
    assert reader.read({"a": {"metrics": {"late": 1}}}) == {"late": 1}


@KINDS
def test_a_row_of_another_length_is_named(kind):
    with pytest.raises(EnvError, match="reward must be one value, or one for each of the 2 agents"):
        one_step(kind, [1, 2, 3], False, False, {})


def test_a_dict_that_names_no_agent_is_refused():
    assert one_step(Pair, dict(zip(np.arange(2), [1, 3], strict=True)), False, False, {}).reward.tolist() == [
        [1, 3]
    ]
    with pytest.raises(EnvError, match=r"each agent \('agent_0', 'agent_1'\)"):
        one_step(Pair, {"red": 1, "blue": 2}, False, False, {})


def test_a_row_follows_the_envs_list_of_agents_and_a_quantity_may_be_keyed_by_agent():
    class Reversed(RLlibPair):
        possible_agents = ("agent_0", "agent_1")

        def reset(self, seed=None):
            return {"agent_1": 1, "agent_0": 0}, {}

    step = one_step(Reversed, [1, 3], False, False, {"error": by_agent(1, 2)})
    assert step.reward.tolist() == [[1, 3]] and {k: each[0] for k, each in step.metrics.items()} == {
        "error": 1.5
    }


def test_nested_actions_take_gymnasiums_masks():
    acted = spaces.Dict(fire=TWO, move=spaces.Discrete(3), turn=spaces.Box(0, 1, (1,)))
    info = {"action_mask": {"move": np.array([0, 1, 1]), "fire": None, "turn": None}}
    with batch_of(lambda: Scripted([{"a": ([0], 0, False, False, info)}], {}, {"a": acted}, ["a"])) as batch:
        assert play(batch, 0)[0].action_mask[0, 0].astype(int).tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 0]]


def test_a_finished_member_of_a_tuple_stops_acting_and_being_paid():
    env = Pair(((-5, 1), (True, False), False, {}), ((-5, 1), (True, False), True, {}))
    with batch_of(lambda: env) as batch:
        _, (first, second) = play(batch, 2)
    assert [first.reward.tolist(), second.reward.tolist()] == [[[-5, 1]], [[0, 1]]]
    assert first.obs_batch.present.tolist() == [[False, True]] and env.received == [(1, 1), (1, 1)]
    assert second.truncated[0] and second.obs_batch.present.tolist() == [[False, True]]


def test_a_team_with_a_dict_space_still_gets_whole_actions_after_one_has_finished():
    with batch_of(lambda: Keyed(*[(1, by_agent(True, False), False, {})] * 2)) as batch:
        assert play(batch, 2)[1][1].reward.tolist() == [[0, 1]]


@KINDS
@pytest.mark.parametrize("limit", [1, 2])
def test_env_time_limit_turns_only_a_late_termination_into_a_truncation(kind, limit):
    step = one_step(kind, 0, True, False, {}, time_limit=limit)
    assert (step.terminated[0], step.truncated[0]) == (limit == 2, limit == 1)
    assert limit == 2 or step.obs_batch.obs.tolist() == [[[0, 1], [1, 0]]]


def test_env_time_limit_holds_for_a_batched_env():
    class Ending(BatchedEnv):
        num_envs, possible_agents = 2, ("a",)
        observation_space, action_space, time = spaces.Box(0, 1, (1,)), TWO, 0

        def reset(self, indices, seeds):
            return Observation(np.zeros((len(indices), 1, 1)))

        def step(self, actions):
            self.time += 1
            return Step(self.reset([0, 1], []), np.zeros(2), np.array([1, 2]) == self.time, np.zeros(2, bool))

    with batch_of(Ending, 2, time_limit=2) as batch:
        _, (first, second) = play(batch, 2)
    assert first.terminated.tolist() == [True, False] and not first.truncated.any()
    assert second.truncated.tolist() == [False, True] and not second.terminated.any()


def test_patterns_fill_groups_and_yield_to_names():
    agents = ["red_1", "red_0", "blue_0", 7, "odd[0]"]
    groups = {"red": ["red_*"], "lead": ["red_1", "odd[0]"], "rest": ["b?ue_*", "[0-9]"]}
    with batch_of(lambda: Scripted([{}], possible=agents), groups=groups) as batch:
        assert batch.team.members == {"red": [1], "lead": [0, 4], "rest": [2, 3]}
    for wrong, message in [({"g": ["green_*"]}, "matches no agent"), ({"a": ["r*"], "b": ["*_0"]}, "twice")]:
        with (
            pytest.raises(ConfigError, match=message),
            batch_of(lambda: Scripted([{}], possible=agents), groups=wrong),
        ):
            pass
