"""Ids, groups, and what each agent's rows look like to a learner."""

import enum
from dataclasses import dataclass

import numpy as np
import pytest
from fakes import Scripted
from gymnasium import spaces
from harness import batch_of, built, config_for, greedy_return, learn
from hypothesis import given
from hypothesis import strategies as st

import marl
from marl.envs import BatchedEnv, Observation, Step
from marl.envs.games import CueMatching
from marl.envs.specs.actions import Actions
from marl.envs.specs.encoding import ObsBatch, writer_of
from marl.envs.specs.groups import Agent, Team, agent_names, form_team
from marl.envs.specs.spaces import NOTHING, bytes_of, layout_of, size_of
from marl.errors import EnvError

IDS = st.recursive(
    st.integers(2, 99) | st.text(max_size=3),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner),
    max_leaves=3,
)


@given(
    st.lists(
        st.tuples(IDS, st.sampled_from(["a/b", "a b", "c", None]), st.integers(1, 5)),
        min_size=1,
        unique_by=lambda row: row[0],
    )
)
def test_groups_share_out_every_agent_once_and_see_only_their_own(rows):
    ids, groups = [id for id, _, _ in rows], {}
    for id, group, _ in reversed(rows):
        if group:
            groups.setdefault(group, []).append(id)
    agents = [
        Agent(name, {"shape": [size]}, Actions.of(spaces.Discrete(size)))
        for name, (_, _, size) in zip(agent_names(ids), rows, strict=True)
    ]
    team = form_team(agents, groups, NOTHING)
    assert sorted(slot for group in team.groups for slot in group.slots) == list(range(len(ids)))
    assert [[ids[slot] for slot in group.slots] for group in team.groups[: len(groups)]] == list(
        groups.values()
    )
    assert Team.from_json(team.to_json()) == team
    obs_batch = ObsBatch.empty(team, 1)
    obs_batch.obs[0, :, 0] = range(len(ids))
    for group in team.groups:
        seen = obs_batch.of(group)
        assert seen["obs"][0, :, 0].tolist() == group.slots
        assert seen["action_mask"].sum((0, 2, 3)).tolist() == [rows[slot][2] for slot in group.slots]


LEAVES = st.sampled_from(
    [
        spaces.Box(-1, 1, (2, 3)),
        spaces.Box(-1, 1, ()),
        spaces.Box(0, 255, (4, 5, 3), np.uint8),
        spaces.Discrete(3, start=-7),
        spaces.MultiDiscrete([2, 3], start=[4, 0]),
        spaces.MultiBinary(3),
    ]
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("xyz"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


@given(SPACES)
def test_any_nesting_flattens_to_the_numbers_that_gymnasium_gives(space):
    space.seed(0)
    layout, value = layout_of(space), space.sample()
    row, pixels = np.zeros(size_of(layout), np.float32), np.zeros(bytes_of(layout), np.uint8)
    writer_of(layout)(value, row, pixels)
    np.testing.assert_allclose(np.sort(np.concatenate([row, pixels])), np.sort(spaces.flatten(space, value)))


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Badge:
    number: int


class Renamed(CueMatching):
    def __init__(self):
        super().__init__()
        self.possible_agents = [
            Colour.RED,
            Badge(1),
            ("car", 2),
            frozenset("ab"),
            np.int64(7),
            object(),
            object(),
        ]


def test_ids_of_any_hashable_type_train_and_act():
    with built(
        config_for("ppo", Renamed, num_envs_per_env_runner=4, groups={"g": ["red", ["car", 2], 7]})
    ) as trained:
        assert trained.team.members["g"] == [0, 2, 4]
        learn(trained, goal=9.99, steps=10_000)
        policy = marl.load_policy(trained.save_to_path("saved"))
    observations, _ = Renamed().reset(seed=0)
    assert policy.act(observations) == {agent: seen[:4].argmax() for agent, seen in observations.items()}


def streams_of(script, steps, **settings):
    marl.register_env("scripted", lambda _: Scripted(script, possible="ab"))
    with built(config_for("ppo", "scripted", **settings)) as trained:
        (rollout,) = trained.env_runner.sample(num_timesteps=steps)
    return {
        group: {name: rows.reshape(len(rows), -1).T.tolist() for name, rows in stream.items() if rows.size}
        for group, stream in rollout.streams.items()
    }


# b is cut short after one step, and a goes on to terminate.
ONE_LEAVES = [{"a": ([1],), "b": ([2],)}, {"a": ([3], 1), "b": ([4], 5, False, True)}, {"a": ([5], 7, True)}]


def test_a_team_goes_on_when_one_member_is_truncated():
    stream = streams_of(ONE_LEAVES, 2)["default_policy"]
    assert stream["reward"] == [[3, 7 / 2, 0]] and stream["acted"] == [[1, 1, 0]]
    assert [agent[:2] for agent in stream["present"]] == [[1, 1], [1, 0]]


def test_with_its_own_reward_a_truncated_agent_bootstraps_from_its_last_observation():
    stream = streams_of(ONE_LEAVES, 2, individual_rewards=True)["default_policy"]
    assert stream["reward"] == [[1, 7, 0], [5, 0, 0]] and stream["acted"] == [[1, 1, 0], [1, 0, 0]]
    assert stream["obs"][1][:2] == [2, 4] and stream["present"][1][:2] == [1, 1]


def test_a_group_that_terminates_as_the_episode_is_truncated_does_not_bootstrap():
    script = [{"a": ([1],), "b": ([2],)}, {"a": ([3], 1, True), "b": ([4], 5, False, True)}]
    streams = streams_of(script, 1, groups={"hunter": ["a"], "prey": ["b"]})
    assert (streams["hunter"]["terminated"][0][0], streams["prey"]["terminated"][0][0]) == (True, False)


class Restless(CueMatching):
    """Agents join late and die at random, and episodes take from 1 to 300 steps. A step pays up to 1."""

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self._steps = int(self._random.choice([1, 2, 3, 300]))
        self._waiting, self.agents = self.agents[2:], self.agents[:2]
        return self._deal(), {}

    def step(self, actions):
        assert list(actions) == self.agents
        acted = self.agents
        _, rewards, over, cut, infos = super().step(actions)
        if len(self.agents) > 1 and self._random.random() < 0.2:
            over[acted[0]], self.agents = True, acted[1:]
        if self.agents and self._time == 2 and self._random.random() < 0.5:
            self.agents = self.agents + self._waiting
        if self.agents:
            infos[self.agents[0]] = {}
        infos[acted[0]] = {"metrics": {"right": rewards[acted[0]]}}
        return self._deal(), rewards, over, cut, infos


class Unlike(CueMatching):
    """One agent sees 3 huge values and has 2 actions, one 5 tiny values and 4 actions, one an image."""

    def observation_space(self, agent):
        image = spaces.Box(0, 255, (4, 4), np.uint8)
        return {"agent_0": spaces.Box(0, 1e4, (3,)), "agent_1": self._observed, "agent_2": image}[agent]

    def action_space(self, agent):
        return spaces.Discrete(2, start=10) if agent == "agent_0" else self._acted

    def state(self):
        return np.full((6, 6), self._time, np.uint8), np.array(self._cues)

    def _deal(self):
        first, second, third = super()._deal().values()
        self._cues[0] = 10 + self._cues[0] % 2
        seen = [
            1e4 * np.array([first[1] + first[3], 0, 1]),
            second / 100,
            np.diag(third[:4] * 255).astype(np.uint8),
        ]
        return dict(zip(self.agents, seen, strict=True))


@pytest.mark.parametrize("algorithm", ["qmix", "dqn", "mappo"])
def test_agents_that_come_and_go_learn(algorithm):
    with built(
        config_for(algorithm, Restless, num_envs_per_env_runner=8, gamma=0.5, recurrent=algorithm == "mappo")
    ) as trained:
        while trained.evaluate()["env_runners"]["metrics"]["right"] < 0.95:  # random play is right 0.25
            assert trained.train()["num_env_steps_sampled_lifetime"] < 30_000


@pytest.mark.parametrize(
    ("algorithm", "shared"),
    [("qmix", True), ("mappo", True), pytest.param("vdn", False, marks=pytest.mark.slow)],
)
def test_agents_with_unlike_spaces_learn_in_one_group(algorithm, shared):
    with built(config_for(algorithm, Unlike, num_envs_per_env_runner=8, share_weights=shared)) as trained:
        learn(trained, goal=9.5)  # random play earns 3.3


def test_an_episode_that_never_ends_trains_and_its_evaluation_ends():
    settings = {"env_config": {"steps": 10**9}, "evaluation_config": {"max_episode_steps": 20}}
    with built(config_for("ppo", **settings)) as trained:
        learn(trained, goal=19)
        *_, sampled = (trained.train()["env_runners"] for _ in range(4))
        evaluated = trained.evaluate()["env_runners"]
    assert np.isnan(sampled["episode_return_mean"]) and sampled["reward_per_step"] > 0.5
    assert evaluated["cut_episodes"] == evaluated["num_episodes"] > 0


def test_max_episode_steps_truncates():
    with built(config_for("ppo", max_episode_steps=4)) as trained:
        (rollout,) = trained.env_runner.sample(num_timesteps=8)
        assert greedy_return(trained) <= 4
    assert [(len(each), each.is_truncated) for each in rollout.episodes] == [(4, True)] * 2
    assert not rollout.streams["default_policy"]["terminated"].any()


class Lamps(BatchedEnv):
    """The lit row of an image is the answer, and the row below it is illegal."""

    possible_agents = ("a", "b")
    observation_space, action_space = spaces.Box(0, 255, (4, 4, 1), np.uint8), spaces.Discrete(4)

    def __init__(self):
        self.num_envs, self._random = marl.context().num_envs, np.random.default_rng(0)
        self._cues = np.zeros((self.num_envs, 2), int)

    def reset(self, indices, seeds):
        self._cues[indices] = self._random.integers(4, size=(len(indices), 2))
        lit = np.arange(4) == self._cues[indices, :, None]
        image = np.broadcast_to(255 * lit[..., None, None], (len(indices), 2, 4, 4, 1)).astype(np.uint8)
        return Observation(image, image[:, 0], action_mask=~np.roll(lit, 1, -1))

    def step(self, actions):
        assert (actions != (self._cues + 1) % 4).all()
        reward, over = (actions == self._cues) * 1.0, np.ones(self.num_envs, bool)
        return Step(self.reset(np.arange(self.num_envs), None), reward, over, ~over)


def test_a_batched_env_with_images_masks_and_a_scripted_group():
    def read_off(observations, infos):
        return {agent: int(image.argmax()) // 4 for agent, image in observations.items()}

    fixed = {"groups": {"pupil": ["a"]}, "fixed_groups": {"b": {"script": read_off}}}
    with built(
        config_for("qmix", Lamps, num_envs_per_env_runner=8, evaluation_duration=50, **fixed)
    ) as trained:
        learn(trained, goal=0.99)
        assert trained.train()["env_runners"]["module_episode_returns_mean"]["b"] == 1


def test_a_float_frame_in_a_uint8_space_is_refused():
    env = Scripted(
        [{"a": (np.full((4, 4), 0.9),)}], {"a": spaces.Box(0, 255, (4, 4), np.uint8)}, possible="a"
    )
    with batch_of(lambda: env) as batch, pytest.raises(EnvError, match=r"float64.*uint8"):
        batch.reset(np.array([0]), [0])
