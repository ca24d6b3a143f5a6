"""A subclass of one of RLlib's wrappers runs its own methods."""

import gymnasium
import numpy as np
import pytest
from fakes import Scripted
from gymnasium import spaces
from harness import batch_of, play
from pettingzoo.utils.conversions import parallel_to_aec
from ray.rllib.env.wrappers.group_agents_wrapper import GroupAgentsWrapper
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv

from marl.envs.games import TwoStep


def two_step():
    env = TwoStep()
    env.metadata, env.render_mode = env.metadata | {"is_parallelizable": True}, None
    return env


class Fining:
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: pay - 3 for agent, pay in rewards.items()}, *rest


class Fined(Fining, ParallelPettingZooEnv):
    pass


def test_its_step_runs_and_the_env_keeps_its_state():
    with batch_of(lambda: Fined(two_step())) as envs:
        _, (first, second) = play(envs, 2)
    assert first.obs_batch.state.tolist() == [[0, 0, 1]]
    assert second.reward.tolist() == [[5, 5]] and second.terminated[0]


def test_its_step_runs_turn_by_turn():
    class FinedTurns(Fining, PettingZooEnv):
        pass

    with batch_of(lambda: FinedTurns(parallel_to_aec(two_step()))) as envs:
        first, steps = play(envs, 4)
    assert first.present.tolist() == [[True, False]] and steps[-1].terminated[0]
    assert sum(step.reward for step in steps).tolist() == [[8 - 2 * 3, 8 - 3 * 3]]


def test_agents_keep_their_order_and_may_join_and_end_in_different_ways():
    script = [
        {"c": ([1],), "a": ([2],)},
        {"c": ([3], 1), "a": ([4], 5), "b": ([6],)},
        {"c": ([7], 1, True), "a": ([8], 2, False, True), "b": ([9], 3, True)},
    ]
    with batch_of(lambda: Fined(Scripted(script, possible="cba"))) as envs:
        _, (middle, last) = play(envs, 2)
    assert middle.obs_batch.obs.ravel().tolist() == [3, 6, 4]
    assert last.reward.tolist() == [[-2, 0, -1]] and last.truncated[0]


def test_its_reset_spaces_state_masks_and_pictures_count():
    class Own(ParallelPettingZooEnv):
        def state(self):
            return np.array([7.0])

        def action_masks(self):
            return [0, 1]

        def render(self):
            return np.ones((2, 2, 3), np.uint8)

    class Widened(Own):
        def __init__(self, env):
            super().__init__(env)
            self.observation_space = spaces.Box(0, 9, (9,))

        def reset(self, *, seed=None, options=None):
            return dict.fromkeys(super().reset(seed=seed)[0], np.ones(9)), {}

    for kind in (Own, Widened):
        with batch_of(lambda kind=kind: kind(two_step())) as envs:
            first, _ = play(envs, 0)
            assert envs.render(0, insist=True).shape == (2, 2, 3)
        assert first.state.tolist() == [[7]] and first.action_mask.ravel().tolist() == [0, 1, 0, 1]
    assert first.obs.sum() == 18


def test_a_change_to_a_groups_reward_is_divided_among_its_members():
    class FinedGroup(Fining, GroupAgentsWrapper):
        pass

    script = [{"a": ([0],), "b": ([0],)}, {"a": ([1], 1, True), "b": ([2], 5, True)}]
    env = Scripted(script, possible="ab")
    with batch_of(lambda: FinedGroup(ParallelPettingZooEnv(env), {"pair": ["a", "b"]})) as envs:
        _, (step,) = play(envs, 1)
    assert envs.team.members == {"pair": [0, 1]} and env.received == [{"a": 1, "b": 1}]
    assert step.reward.tolist() == [[-0.5, 3.5]] and step.terminated[0]


def test_a_gymnasium_wrapper_may_give_the_state():
    class Stated(gymnasium.Wrapper):
        def state(self):
            return np.array([7.0])

    with batch_of(lambda: gymnasium.Wrapper(Stated(gymnasium.make("FrozenLake-v1")))) as envs:
        assert play(envs, 0)[0].state.tolist() == [[7]]


@pytest.mark.parametrize("kind", [GroupAgentsWrapper, type("Mine", (GroupAgentsWrapper,), {})])
def test_the_env_inside_a_group_is_closed(kind):
    env, closed = two_step(), []
    env.close = lambda: closed.append(True)
    with batch_of(lambda: kind(ParallelPettingZooEnv(env), {"pair": env.possible_agents})):
        pass
    assert closed == [True]
