"""Masks hold wherever an env gives them, and a policy that was trained with them needs them."""

import gymnasium
import numpy as np
import pytest
from fakes import Scripted
from gymnasium import spaces
from harness import batch_of, built, config_for, greedy_return, play
from pettingzoo.utils.conversions import parallel_to_aec
from pettingzoo.utils.wrappers import BaseWrapper

import marl
from marl.errors import ConfigError, EnvError

BIT = spaces.Box(0, 1, (1,))
ROWS = {"a": [0, 1], "b": [1, 0]}


class Tempting(gymnasium.Env):
    """Action 2 pays most, and is illegal."""

    observation_space, action_space = BIT, spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.time = 0
        return [0], {}

    def step(self, action):
        self.time += 1
        return [0], float(action), False, self.time == 5, {}


class ByMethod(Tempting):
    def action_masks(self):
        return np.array([True, True, False])


class ByLaterInfos(Tempting):
    def step(self, action):
        return *super().step(action)[:4], {"avail_actions": [1, 1, 0]}


def masks_of(env):
    with batch_of(lambda: env) as envs:
        first, (step,) = play(envs, 1)
    assert (first.action_mask == step.obs_batch.action_mask).all() or not step.obs_batch.present.all()
    return first.action_mask[0, :, 0].astype(int).tolist()


def pair(info=None, **attributes):
    env = Scripted([{agent: ([0], 0, False, False, info or {}) for agent in "ab"}] * 2, possible="ab")
    vars(env).update(attributes, metadata={}, render_mode=None)
    return env


@pytest.mark.parametrize(
    "attributes",
    [
        {"action_masks": lambda: ROWS},
        {"action_masks": lambda agent: ROWS[agent]},
        {"action_masks": lambda: np.array([0, 1, 1, 0])},
        {"avail_actions": np.array([[0, 1], [1, 0]])},
        {"avail_actions": lambda: [[0, 1], [1, 0]]},
        {"get_avail_agent_actions": lambda index: [index, 1 - index]},
    ],
)
def test_a_team_gives_them_in_any_form(attributes):
    assert masks_of(pair(**attributes)) == [[0, 1], [1, 0]]


def test_they_are_found_inside_wrappers_and_the_outermost_counts():
    wrapped = gymnasium.wrappers.TimeLimit(gymnasium.Wrapper(ByMethod()), 9)
    assert masks_of(wrapped) == [[1, 1, 0]]
    wrapped.env.action_masks = lambda: [0, 1, 1]
    assert masks_of(wrapped) == [[0, 1, 1]]
    wrapped.action_masks = None
    assert masks_of(wrapped) == [[1, 1, 1]]


def test_a_mask_for_the_turn_goes_to_that_agent_alone():
    env = BaseWrapper(parallel_to_aec(pair()))
    env.action_masks = lambda: ROWS[env.agent_selection]
    with pytest.raises(ConfigError, match="a method that takes the agent"):
        masks_of(env)
    env.metadata["is_parallelizable"] = False
    assert masks_of(env) == [[0, 1], [1, 1]]


def test_avail_actions_may_be_a_key_and_action_mask_comes_first():
    assert masks_of(pair({"avail_actions": [0, 1]})) == [[0, 1]] * 2
    assert masks_of(pair({"action_mask": [0, 1], "avail_actions": [7]}, avail_actions="no")) == [[0, 1]] * 2
    space = spaces.Dict(obs=BIT, avail_actions=spaces.MultiBinary(2))
    script = [{"a": ({"obs": [0], "avail_actions": [0, 1]},)}] * 2
    assert masks_of(Scripted(script, {"a": space}, possible="a")) == [[0, 1]]
    env = pair()
    env.step = lambda actions, step=env.step: (*step(actions)[:4], {"avail_actions": list(ROWS.values())})
    assert masks_of(env) == [[0, 1], [1, 0]]


def test_one_that_is_nested_in_the_observation_holds():
    space = spaces.Dict(own=spaces.Dict(at=BIT, action_mask=spaces.MultiBinary(2)))
    script = [{"a": ({"own": {"at": [0], "action_mask": [0, 1]}},)}] * 2
    assert masks_of(Scripted(script, {"a": space}, possible="a")) == [[0, 1]]


@pytest.mark.parametrize("info", [{"action_mask": [0, -np.inf]}, {"avail_actions": [1, 2]}])
def test_logits_and_lists_of_actions_are_not_taken_for_masks(info):
    with pytest.raises(EnvError, match="1 for a legal action and 0 for"):
        masks_of(pair(info))


def test_an_action_mask_may_hold_counts():
    assert masks_of(pair({"action_mask": [0, 3]})) == [[0, 1]] * 2


def test_continuous_actions_have_none():
    env = pair({"avail_actions": [1, 1, 1]}, avail_actions=[1], action_space=lambda agent: BIT)
    assert masks_of(env) == [[], []]


@pytest.mark.parametrize("value", [[0, 1, 2], [1], ["left", "right", "up"], 3])
def test_what_is_no_mask_is_refused(value):
    env = Tempting()
    env.avail_actions = value
    with pytest.raises(EnvError, match=r"`avail_actions` must give .* a 0 or a 1"):
        masks_of(env)


@pytest.mark.parametrize(("env", "best"), [(ByMethod, 5), (ByLaterInfos, 6)])
def test_a_policy_learns_within_them_and_refuses_to_act_without(env, best):
    with built(config_for("ppo", env, num_envs_per_env_runner=8, lr=0.01)) as trained:
        trained.train()
        assert greedy_return(trained) in (5, best)
        policy = marl.load_policy(trained.save_to_path("saved"))
    seen = {"agent_0": [0]}
    with pytest.raises(ConfigError, match=r"trained with action masks.*act\(observations, "):
        policy.act(seen)
    assert policy.act(seen, {"agent_0": {"action_mask": [1, 0, 0]}}) == {"agent_0": 0}
    if env is ByMethod:  # its own infos do not hold them
        with pytest.raises(ConfigError, match="action_mask"):
            policy.act(seen, {"agent_0": {}})
    else:
        assert policy.act(seen, {"agent_0": {}})
