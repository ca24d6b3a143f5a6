"""What a `state` beside `obs` means."""

import pytest
from fakes import Scripted
from gymnasium import spaces
from harness import batch_of, play
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

from marl.errors import ConfigError

SPACE = spaces.Dict(obs=spaces.Box(0, 9, (1,)), state=spaces.Box(0, 9, (1,)))


def zoo(*states):
    row = {agent: ({"obs": [1], "state": [state]},) for agent, state in zip("ab", states, strict=False)}
    return Scripted([row], dict.fromkeys(row, SPACE), possible=row)


def grouped(*states):
    return ParallelPettingZooEnv(zoo(*states)).with_agent_groups({"all": list("ab"[: len(states)])})


@pytest.mark.parametrize(
    ("env", "options", "seen", "state"),
    [
        (zoo(7), {}, [[1, 7]], []),
        (grouped(7), {"mixes": True}, [[1, 7]], []),
        (zoo(7), {"observed_state": "global"}, [[1]], [7]),
        (zoo(7, 8), {"observed_state": "own"}, [[1, 7], [1, 8]], []),
        (zoo(7, 7), {"observed_state": "global"}, [[1], [1]], [7]),
        (grouped(7, 7), {}, [[1], [1]], [7]),
        (grouped(7, 7), {"observed_state": "own"}, [[1, 7], [1, 7]], []),
        (ParallelPettingZooEnv(zoo(7, 7)), {"mixes": True}, [[1], [1]], [7]),
    ],
)
def test_it_is_global_by_rllibs_convention_or_on_request(env, options, seen, state):
    with batch_of(lambda: env, **options) as envs:
        first, _ = play(envs, 0)
    assert (first.obs[0].tolist(), first.state[0].tolist()) == (seen, state)


@pytest.mark.parametrize("env", [zoo(7, 7), ParallelPettingZooEnv(zoo(7, 7)), grouped(7, 8)])
def test_otherwise_the_file_is_asked(env):
    with (
        pytest.raises(ConfigError, match=r"observed_state: own.*observed_state: global"),
        batch_of(lambda: env),
    ):
        pass
