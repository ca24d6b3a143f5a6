"""Each kind of space is learned, and a saved policy takes the env's own observations. Chance is 2.5 of 10."""

import numpy as np
import pytest
import torch
from fakes import Recall, Reshaped
from gymnasium import spaces
from harness import built, config_for, group_of, learn, played_by

import marl
from marl.algorithms.nn.joint_choices import JointChoices
from marl.envs.specs.actions import Actions, pick
from marl.errors import ConfigError

TWO = spaces.Discrete(2)
HYBRID = spaces.Tuple([spaces.Box(10, 20, (1,)), spaces.Dict(fire=spaces.Discrete(2, start=5))])


def corner(cue, random, dtype=np.float32, side=6):
    grid = random.integers(100, size=(2, 2, 1)) + 150 * (np.arange(4) == cue).reshape(2, 2, 1)
    return grid.repeat(side // 2, 0).repeat(side // 2, 1).astype(dtype)


def rays(cue, random):
    return np.where(np.arange(4) == cue, np.inf, random.random(4))


def neighbours(cue, random):
    return np.full((random.integers(1, 4), 1), cue, np.float32)


GRID = spaces.Dict(grid=spaces.Box(0, 255, (6, 6, 1)), noise=spaces.Box(0, 1, (1,)))
CASES = {
    "hybrid": ("mappo", {}, {"acted": HYBRID, "read": lambda a: 2 * (a[0][0] > 15) + a[1]["fire"] - 5}),
    "dict": ("vdn", {}, {"acted": spaces.Dict(a=TWO, b=TWO), "read": lambda a: 2 * a["a"] + a["b"]}),
    "branches": (
        "qmix",
        {"dueling": True},
        {"acted": spaces.MultiDiscrete([3, 2]), "read": lambda a: 2 * a[0] + a[1]},
    ),
    "lidar": ("ppo", {}, {"observed": spaces.Box(0, np.inf, (4,)), "shown": rays}),
    "raw lidar": (
        "qmix",
        {"normalize_observations": False},
        {"observed": spaces.Box(0, np.inf, (4,)), "shown": rays},
    ),
    "sequence": (
        "ppo",
        {"model_config": {"attention_dim": 16}, "max_observed_rows": 4},
        {"observed": spaces.Sequence(spaces.Box(0, 3, (1,)), stack=True), "shown": neighbours},
    ),
    "grid": (
        "ppo",
        {"model_config": {"conv_filters": [[4, 3, 3]]}},
        {
            "observed": GRID,
            "shown": lambda cue, random: {"grid": corner(cue, random), "noise": random.random(1)},
        },
    ),
    "resized": (
        "ppo",
        {"resize_images": 4},
        {"observed": spaces.Box(0, 255, (32, 32, 1), np.uint8), "shown": lambda *a: corner(*a, np.uint8, 32)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_learned_and_played(case):
    algorithm, settings, shape = CASES[case]
    marl.register_env("reshaped", lambda _: Reshaped(**shape))
    with built(config_for(algorithm, "reshaped", num_envs_per_env_runner=8, **settings)) as trained:
        learn(trained, 9.5)
        trained.save_to_path("saved")
        assert not trained.event_log.counts
        convolves = any(each.ndim == 4 for each in trained.get_module().get_state().values())
    assert convolves == (case in ("grid", "resized"))
    assert played_by(marl.load_policy("saved"), Reshaped(**shape)) > 9


def test_a_stack_of_frames_serves_as_a_memory():
    with built(config_for("ppo", "fakes:Recall", num_envs_per_env_runner=8, frame_stack=4)) as trained:
        learn(trained, 3.9)  # with no memory, 1.75 is the best
        trained.save_to_path("saved")
    assert played_by(marl.load_policy("saved"), Recall()) > 3.7


def test_a_row_holds_the_choices_first_and_decodes_into_the_envs_own_structure():
    actions = Actions.from_json(Actions.of(HYBRID).to_json())
    assert actions == Actions.of(HYBRID) and (actions.choices, actions.width) == ([2], 2)
    steer, trigger = pick(actions.decoder()(np.array([[1, 0.5]])), (0,))
    assert steer.tolist() == [17.5] and trigger == {"fire": 6}
    assert Actions.of(spaces.Box(-1, 1, (2,), int)).choices == [3, 3]


def test_a_combination_is_legal_if_each_of_its_options_is():
    joint = JointChoices(group_of(spaces.MultiDiscrete([3, 2]), agents=1))
    mask = np.array([[[[True, False, True], [False, True, False]]]])
    legal = [[[[False, True, False, False, False, True]]]]
    assert joint.mask(torch.tensor(mask)).tolist() == legal
    assert joint.join(torch.tensor([[[2, 1]]])).tolist() == [[[5]]]
    assert joint.split(torch.tensor([[[4]]])).tolist() == [[[2, 0]]]
    with pytest.raises(ConfigError, match=r"up to 4,096.*has 19,683"):
        JointChoices(group_of(spaces.MultiDiscrete([3] * 9)))
