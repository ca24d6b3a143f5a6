"""Envs in the forms of PyMARL and SMAC, and of the MAPPO and HARL code bases."""

import numpy as np
import pytest
from gymnasium import spaces
from harness import batch_of, learn, play, trainer_for

import marl
from marl.errors import EnvError


class Guessing:
    """PyMARL's form. Two agents earn 1 a step between them for repeating their bits. Action 2 is illegal."""

    def __init__(self, says_limit=True):
        self._random, self._says_limit = np.random.default_rng(marl.context().seed), says_limit

    def seed(self):
        """As in SMAC, this only tells the seed."""

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 1, "state_shape": 3, "episode_limit": 5}

    def get_obs(self):
        return [np.array([bit], np.float32) for bit in self.bits]

    def get_state(self):
        return np.array([*self.bits, self.time], np.float32)

    def get_avail_actions(self):
        return [[1, 1, 0], [1, 1, 0]]

    def reset(self):
        self.time, self.bits = 0, self._random.integers(2, size=2)

    def step(self, actions):
        assert actions.shape == (2,) and 2 not in actions
        reward = float(np.mean(actions == self.bits))
        self.time, self.bits = self.time + 1, self._random.integers(2, size=2)
        info = {"battle_won": True, "episode_limit": self._says_limit} if self.time == 5 else {}
        return reward, self.time == 5, info


class FiveResults(Guessing):
    """EPyMARL's form."""

    def step(self, actions):
        reward, over, _ = super().step(actions)
        return self.get_obs(), reward, False, over, {}


class SixResults(Guessing):
    observation_space, action_space = [spaces.Box(0, 1, (1,))] * 2, [spaces.Discrete(3)] * 2
    share_observation_space = [spaces.Box(0, 5, (3,))] * 2

    def seed(self, seed):
        self._random = np.random.default_rng(seed)

    def reset(self):
        super().reset()
        return self.get_obs(), [self.get_state()] * 2, self.get_avail_actions()

    def step(self, actions):
        reward, over, _ = super().step(actions)
        infos = [{"bad_transition": over and self._says_limit}] * 2
        states = [self.get_state()] * 2
        return self.get_obs(), states, [[reward]] * 2, [over] * 2, infos, self.get_avail_actions()


class Battle:
    """As MAPPO's StarCraft env: sizes for spaces, and a first unit that dies at once, but needs its no-op."""

    observation_space = share_observation_space = [[1, [1, 1]]] * 2
    action_space = [spaces.Discrete(3)] * 2

    def reset(self):
        self.received = []
        return np.ones((2, 1)), np.array([[10.0], [20.0]]), np.ones((2, 3))

    def step(self, actions):
        self.received.append(actions.tolist())
        dones, masks = [True, len(self.received) == 3], np.array([[0, 0, 1], [1, 1, 0]])
        return np.ones((2, 1)), np.array([[0.0], [21.0]]), [[3.0]] * 2, dones, [{}, {}], masks


@pytest.mark.parametrize(
    ("make", "is_truncated"),
    [
        (Guessing, True),
        (lambda: Guessing(says_limit=False), False),
        (FiveResults, True),
        (SixResults, True),
        (lambda: SixResults(says_limit=False), False),
    ],
)
def test_masks_states_and_endings_are_read(make, is_truncated):
    with batch_of(make) as envs:
        first, steps = play(envs, 5)
    assert first.action_mask[0, :, 0].tolist() == [[True, True, False]] * 2
    assert first.state[0].tolist() == [*first.obs[0, :, 0], 0]
    assert steps[0].reward[0].tolist() == [first.obs[0].mean()] * 2
    assert not any(step.terminated[0] or step.truncated[0] for step in steps[:4])
    assert (steps[4].truncated[0], steps[4].terminated[0]) == (is_truncated, not is_truncated)
    assert steps[4].obs_batch.state[0, 2] == (5 if is_truncated else 0)
    assert not {"episode_limit", "bad_transition"} & steps[4].metrics.keys()


@pytest.mark.parametrize("kind", [Guessing, SixResults])
def test_env_time_limit_makes_the_last_step_a_truncation(kind):
    with batch_of(lambda: kind(says_limit=False), time_limit=5) as envs:
        assert play(envs, 5)[1][4].truncated[0]


def test_pymarls_reward_counts_once_and_its_flags_are_metrics():
    with batch_of(Guessing) as envs:
        last = play(envs, 5)[1][4]
    assert last.one_reward[0] and last.flags == {"battle_won"}


def test_a_dead_unit_is_absent_is_sent_its_no_op_and_is_still_paid():
    with batch_of(Battle) as envs:
        first, steps = play(envs, 3)
        assert envs.workers[0].env.received == [[1, 1], [2, 1], [2, 1]]
    assert steps[0].obs_batch.present[0].tolist() == [False, True] and steps[2].terminated[0]
    assert (first.state[0, 0], steps[0].obs_batch.state[0, 0]) == (10, 21)
    assert steps[1].reward[0].tolist() == [3, 3]


@pytest.mark.parametrize(("kind", "message"), [(Guessing, "PyMARL's form"), (SixResults, "three results")])
def test_a_step_of_another_form_is_named(kind, message):
    env = kind()
    env.step = lambda actions: (0, 0, 0, {})
    with pytest.raises(EnvError, match=message), batch_of(lambda: env) as envs:
        play(envs, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "kind"), [("qmix", Guessing), ("mappo", SixResults)])
def test_they_learn(algorithm, kind):
    with trainer_for(algorithm, kind, num_envs_per_env_runner=8) as trainer:
        learn(trainer, 4.8, steps=3000)  # random play earns 2.5
