import threading

import gymnasium
import numpy as np
import pytest
import torch
from fakes import Scripted
from gymnasium import spaces
from harness import batch_of, play
from pettingzoo.utils.conversions import parallel_to_aec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

import marl
from marl.envs import BatchedEnv, Observation, Step
from marl.envs.games import TwoStep
from marl.errors import ConfigError, EnvError


def test_agents_join_and_die_in_fixed_slots():
    env = Scripted([
        {"a": ([1],), "b": ([2],)},
        {"a": ([3], 1), "b": ([4], 5, True), "c": ([6],)},
        {"a": ([7], 1, True), "c": ([8], 2, False, True)},
    ])  # fmt: skip
    with batch_of(lambda: env) as batch:
        first, (middle, last) = play(batch, 2)
    assert env.received == [{"a": 1, "b": 1}, {"a": 1, "c": 1}]
    assert first.present.tolist() == [[True, True, False]]
    assert middle.obs_batch.obs.ravel().tolist() == [3, 0, 6] and middle.reward.tolist() == [[1, 5, 0]]
    assert not middle.terminated[0] and not middle.truncated[0]
    # One terminated and one was cut short, so the team's value goes on from that one.
    assert last.truncated[0] and not last.terminated[0] and last.obs_batch.obs.ravel().tolist() == [0, 0, 8]


def test_nested_and_unequal_spaces_are_flattened_and_padded():
    nested = spaces.Dict(
        image=spaces.Box(0, 255, (1, 2), np.uint8), rest=spaces.Tuple([spaces.Discrete(3, start=-1)])
    )
    seen = {
        "a": ({"image": np.array([[7, 9]], np.uint8), "rest": (1,)},),
        5: (torch.ones(1, requires_grad=True),),
    }
    acted = {"a": spaces.Discrete(4, start=10), 5: spaces.MultiDiscrete([2, 3])}
    env = Scripted([seen, seen], {"a": nested}, acted, possible=["a", 5])
    with batch_of(lambda: env) as batch:
        obs_batch, _ = play(batch, 1)
    assert obs_batch.obs.tolist() == [[[7, 9, 0, 0, 1], [1, 0, 0, 0, 0]]]
    assert env.received[0]["a"] == 11 and env.received[0][5].tolist() == [1, 1]


def test_masks_come_from_the_info_too():
    env = Scripted([{"a": ([0], 0, False, False, {"action_mask": [0, 1]})}], possible=["a"])
    with batch_of(lambda: env) as batch:
        assert play(batch, 0)[0].action_mask.tolist() == [[[[False, True]]]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"a": ([1, 2],)}, "observation of 'a'.*2 values"),
        ({"z": ([1],)}, "no agent 'z'"),
        ({"a": ([1], [1, 2])}, "reward of 'a'"),
        ({"a": ([1], 0, False, False, {"action_mask": [0, 0]})}, "mask of 'a' allows no action"),
    ],
)
def test_a_broken_contract_is_named(row, message):
    with (
        batch_of(lambda: Scripted([{"a": ([0],)}, row])) as batch,
        pytest.raises(EnvError, match=message) as caught,
    ):
        play(batch, 1)
    assert caught.value.__notes__ == ["In env 0 of runner 0, during step."]


@pytest.mark.parametrize("groups", [{"g": ["a", "z"]}, {"g": ["a"], "h": ["a"]}, {"g": []}])
def test_bad_groups_are_refused_with_the_real_agents(groups):
    with pytest.raises(ConfigError, match="'a', 'b', 'c'"), batch_of(lambda: Scripted([{}]), groups=groups):
        pass


def test_an_agent_left_out_of_the_groups_gets_its_own():
    with batch_of(lambda: Scripted([{}]), groups={"pair": ["c", "a"]}) as batch:
        assert batch.team.members == {"pair": [2, 0], "b": [1]}


@pytest.mark.parametrize("wrap", [lambda env: env, parallel_to_aec, ParallelPettingZooEnv])
def test_pettingzoo_envs_keep_their_state_in_any_wrapper(wrap):
    def make():
        env = TwoStep()
        env.metadata["is_parallelizable"], env.render_mode = True, None
        return wrap(env)

    with batch_of(make) as batch:
        _, (first, second) = play(batch, 2)
    assert first.obs_batch.state.tolist() == [[0, 0, 1]]
    assert second.reward.tolist() == [[8, 8]] and second.terminated[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (dict, "returned a dict"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "returned a CartPoleVectorEnv"),
    ],
)
def test_other_objects_are_refused(make, message):
    with pytest.raises(ConfigError, match=message), batch_of(make):
        pass


def test_gymnasium_tuples_are_teams():
    class Pair(gymnasium.Env):
        observation_space = action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

        def reset(self, seed=None):
            return (0, 1), {}

        def step(self, actions):
            return actions, [1, 3], False, True, {"metrics": {"food": 2}}

    with batch_of(Pair) as batch:
        obs_batch, (step,) = play(batch, 1)
    assert obs_batch.obs.tolist() == [[[1, 0], [0, 1]]] and step.reward.tolist() == [[1, 3]]
    assert step.truncated[0] and step.metrics["food"].tolist() == [2]


def test_rllib_groups_are_adopted_and_survive_a_death():
    closed = []

    class Old(MultiAgentEnv):
        observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

        def reset(self):
            return {1: 0, 2: 0, 3: 0}

        def step(self, actions):
            return (
                dict.fromkeys(actions, 1),
                dict.fromkeys(actions, 1),
                {2: True, "__all__": 2 not in actions},
                {},
            )

        def close(self):
            closed.append(self)

    with batch_of(lambda: Old().with_agent_groups({"pair": [1, 2]})) as batch:
        _, (first, second) = play(batch, 2)
    assert batch.team.members == {"pair": [0, 1], "3": [2]} and len(closed) == 1
    assert first.obs_batch.present.tolist() == [[True, False, True]] and not first.terminated[0]
    assert second.reward.tolist() == [[1, 0, 1]] and second.terminated[0]


@pytest.mark.parametrize(
    ("terminated", "truncated", "cut"),
    [
        ({"__all__": True}, {"__all__": False}, False),
        ({"__all__": False}, {"__all__": True}, True),
        ({"__all__": True}, {"__all__": True}, False),
        ({"__all__": True, "a": False}, {"a": True}, True),
        ({"a": True}, {}, False),
    ],
)
def test_rllib_episode_ends(terminated, truncated, cut):
    class Once(MultiAgentEnv):
        def __init__(self):
            self.observation_spaces = self.action_spaces = {"a": spaces.Discrete(2)}

        def reset(self, *, seed=None, options=None):
            return {"a": 0}, {}

        def step(self, actions):
            return {"a": 1}, {}, terminated, truncated, {}

    with batch_of(Once) as batch:
        _, (step,) = play(batch, 1)
    assert (step.terminated[0], step.truncated[0]) == (not cut, cut)


def test_threads_step_together_and_each_env_keeps_its_own():
    barrier, threads = threading.Barrier(3, timeout=20), {}

    class Waiting(TwoStep):
        def __init__(self):
            super().__init__()
            threads[marl.context().env_index] = threading.get_ident()

        def step(self, actions):
            assert threads[marl.context().env_index] == threading.get_ident()
            barrier.wait()
            return super().step(actions)

    with batch_of(Waiting, 3, threaded=True) as batch:
        assert play(batch, 2)[1][1].terminated.all()


class Counter(BatchedEnv):
    possible_agents = ("a", "b")
    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(3, start=5)

    def __init__(self, count=2, width=1):
        self.num_envs, self.buffer = count, np.zeros((count, 2, width), np.float32)

    def reset(self, indices, seeds):
        return Observation(self.buffer[indices])

    def step(self, actions):
        self.buffer += 1
        never = np.zeros(self.num_envs, bool)
        return Step(Observation(self.buffer), actions[:, 0], never, never)


def test_a_batched_env_may_reuse_its_buffers():
    with batch_of(Counter, 2) as batch:
        _, steps = play(batch, 2)
    assert [step.obs_batch.obs.max() for step in steps] == [1, 2] and steps[0].reward.tolist() == [[6, 6]] * 2


def test_a_batched_env_of_the_wrong_size_or_shape_is_named():
    with pytest.raises(ConfigError, match=r"context\(\).num_envs"), batch_of(Counter, 3):
        pass
    with (
        pytest.raises(EnvError, match=r"`obs` with shape \(2, 2, 4\)"),
        batch_of(lambda: Counter(width=4), 2) as batch,
    ):
        play(batch, 0)
