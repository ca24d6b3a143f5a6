import sys

import gym
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from harness import batch_of, built, config_for, learn, play, run
from old_style import Arena, cameras

from marl.envs import registry
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.calling import call_class, call_with_config
from marl.errors import ConfigError


def test_spaces_are_converted_whole():
    old = gym.spaces.Dict(
        a=gym.spaces.Tuple([gym.spaces.Box(-1, 2, (2,), np.float16), gym.spaces.Discrete(3, start=1)]),
        b=gym.spaces.MultiDiscrete([2, 3]),
        c=gym.spaces.MultiBinary(2),
    )
    assert as_gymnasium([old]) == spaces.Tuple([
        spaces.Dict(
            a=spaces.Tuple([spaces.Box(-1, 2, (2,), np.float16), spaces.Discrete(3, start=1)]),
            b=spaces.MultiDiscrete([2, 3]),
            c=spaces.MultiBinary(2),
        )
    ])  # fmt: skip


def test_lists_of_spaces_are_a_team_that_is_seeded_and_drawn():
    env = Arena(steps=2)
    with batch_of(lambda: env) as batch:
        first, (one, two) = play(batch, 2)
        assert batch.render(0, insist=True).max() == 9
    assert env.seeds == [0, 0] and first.pixels.shape == (1, 2, 144)
    assert one.reward.tolist() == (first.pixels[..., 0] / 200).tolist()
    assert list(one.metrics) == ["Collision"] and two.terminated[0] and not one.terminated[0]


def test_a_population_may_shrink_and_with_max_agents_grow():
    with batch_of(lambda: Arena([2, 1, 3]), max_agents=3) as batch:
        for present in ([True, False, False], [True, True, True]):
            assert play(batch, 1)[1][0].obs_batch.present.tolist() == [present]
    with batch_of(lambda: Arena([2, 3])) as batch, pytest.raises(ConfigError, match=r"3 agents.*max_agents"):
        play(batch, 0)


@pytest.mark.parametrize("library", [gym, gymnasium])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_wrapper_that_is_also_an_rllib_env_is_truncated_by_its_info(library, grouped):
    def make():
        env = cameras(library)
        joint = [library.spaces.Tuple([space] * 2) for space in (env.observation_space, env.action_space)]
        return env.with_agent_groups({"rig": env.agent_ids}, *joint) if grouped else env

    with batch_of(make) as batch:
        last = play(batch, 5)[1][-1]
    assert list(batch.team.members) == ["rig" if grouped else "default_policy"]
    assert last.truncated[0] and not last.terminated[0] and last.obs_batch.present.all()
    assert {name: each[0] for name, each in last.metrics.items()} == {"mpjpe_3d": 5}


def test_a_reset_that_swallows_its_seed_is_seeded_all_the_same():
    class Swallowing(Arena):
        def reset(self, **options):
            return super().reset()

    with batch_of(Swallowing) as batch:
        batch.reset(np.array([0]), [7])
        assert batch.workers[0].env.seeds == [0, 7]


@pytest.mark.parametrize("name", ["old_style:Arena-v0", "Arena-v0"])
def test_an_id_keeps_its_time_limit(name):
    with batch_of(lambda: registry.find_creator(name)({"populations": [3]})) as batch:
        _, steps = play(batch, 3)
    assert [bool(step.truncated[0]) for step in steps] == [False, False, True]
    assert steps[-1].obs_batch.present.tolist() == [[True] * 3] and not steps[-1].terminated[0]


@pytest.mark.parametrize("info", [None, {}, {"x": 5}])
def test_an_old_reset_of_two_dicts_is_not_taken_for_an_observation_and_an_info(info):
    class Pair(gym.Env):
        observation_space, action_space = (
            [gym.spaces.Dict(x=gym.spaces.Discrete(2))] * 2,
            [spaces.Discrete(2)] * 2,
        )

        def reset(self):
            seen = [{"x": 0}, {"x": 1}]
            return seen if info is None else (seen, info)

    with batch_of(Pair) as batch:
        assert play(batch, 0)[0].obs.tolist() == [[[1, 0], [0, 1]]]


def test_creators_of_one_argument_get_the_whole_config():
    class Scene:
        def __init__(self, config=None):
            self.config = config

    config = {"size": 3}
    assert call_with_config(lambda env_config: env_config, config) is config
    assert call_with_config(Scene, config).config is config is call_class(Scene, config).config
    assert call_with_config(lambda config=None: config.get("size", 2), {}) == 2
    # Keywords that fit keep their meaning, as does a None that stands for the env's own defaults.
    assert call_with_config(Scene, {"config": "a.yaml"}).config == "a.yaml"
    assert (
        call_with_config(lambda config=None: ({"size": 7} if config is None else config).get("size"), {}) == 7
    )
    with pytest.raises(ConfigError, match="Did you mean 'speed'"):
        call_with_config(lambda config=None, size=1, speed=1: None, {"size": 2, "sped": 2})


@pytest.mark.parametrize(("algorithm", "env"), [("ppo", "old_style:Arena"), ("qmix", "old_style:make_env")])
def test_they_learn(algorithm, env):
    with built(config_for(algorithm, env, num_envs_per_env_runner=8)) as trained:
        learn(trained, 4.8)  # random play earns 2.5


def test_gym_is_never_imported_for_other_envs():
    code = "import sys, marl.envs.vector.launch, marl.envs.registry; print(*sys.modules)"
    assert "gym" not in run(sys.executable, "-c", code).stdout.split()
