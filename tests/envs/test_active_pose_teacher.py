"""What makes cameras learn: the teacher, the observation's foresight, and mixed crowds."""

import copy
from contextlib import closing

import numpy as np
import pytest
from harness import active_pose, built, config_for, flown, mean_error

from marl.envs.active_pose import flight
from marl.envs.active_pose.features import observe
from marl.envs.active_pose.foresight import BEARINGS
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.tiers.base import ABSENT
from marl.envs.active_pose.vision.belief import Belief
from marl.errors import ConfigError

FAST = {"scene": "crowd", "cameras": 2, "tier": "keypoints", "calibration_views": 1500}
TAUGHT = FAST | {"teacher": True, "foresight": True, "actions": "factored"}


def test_the_teacher_dislikes_a_blocked_view_and_views_that_do_not_cross():
    env = active_pose(8, **TAUGHT)
    flown(env, "fixed", 3)
    joints, people = env._joints, np.full_like(env._people, ABSENT)
    people[:, 0] = env._people[:, 0]

    def cost(first, people):
        eyes = people[:, :1, None] * [1, 1, 0] + np.array([[first], [[0, 200, 250]]])
        return env._teacher.costs(eyes, joints, people)[:, 0, 0].mean()

    blocked = people.copy()
    blocked[:, 1] = people[:, 0] + [50, 0, 0]
    clear = cost([200, 0, 250], people)
    assert cost([200, 0, 250], blocked) > clear + 0.2 and cost([30, 200, 250], people) > clear + 0.4


def test_a_joint_move_costs_what_its_three_axes_do_together():
    axes, joint = (
        flown(active_pose(2, **TAUGHT | {"actions": kind}), 0, 3)[-1].targets
        for kind in ("factored", "discrete")
    )
    for move, action in (([0, 0, 0], 0), ([1, -1, 0], 15), ([-1, 0, 1], 19)):
        assert flight.MOVES[action].tolist() == move
        for name, costs in axes.items():
            summed = costs.reshape(2, 2, 3, 3)[:, :, range(3), np.mod(move, 3)].sum(-1)
            np.testing.assert_allclose(joint[name][..., action], summed, atol=1e-9)


@pytest.mark.slow
def test_cameras_learn_from_the_teacher_alone_to_beat_the_formation():
    env_config = TAUGHT | {"episode_steps": 256, "calibration_views": 4000, "keep_distance": True}
    config = config_for(
        "mappo",
        "active-pose",
        env_config=env_config,
        model_config={"fcnet_hiddens": [128, 128]},
        num_envs_per_env_runner=64,
        teacher_share=1,
        lr=[[0, 2e-3], [160_000, 2e-4]],
        entropy_coeff=[[0, 0.2], [160_000, 0.02]],
        train_batch_size_per_learner=2048,
        minibatch_size=128,
        num_epochs=3,
        metrics_num_episodes_for_smoothing=64,
    )
    with built(config) as trained:
        errors = [trained.train()["env_runners"]["metrics"].get("mpjpe_mm") for _ in range(80)]
    formation = mean_error(flown(active_pose(64, **env_config), "formation", 256))
    assert errors[-1] < formation, errors


def test_foresight_marks_the_bearing_that_someone_is_about_to_cross():
    options = Options.check({"cameras": 2, "people": 2, "foresight": True})
    belief = Belief.initial(1, options)  # the first camera is on the x axis, the second on y
    belief.boxes[..., 4], belief.places[0, 1, :2], belief.velocities[0, 1, :2] = 1, (60, -60), (0, 15)
    maps = observe(belief, options)[0]["foresight"][0, :, -4 * BEARINGS :].reshape(2, 2, 2, BEARINGS).sum(2)
    assert maps.argmax(-1).tolist() == [[14, 0], [10, 12]]  # by camera, in one step and in four
    unseen = copy.deepcopy(belief)
    unseen.boxes[:, :, 1] = 0
    assert not observe(unseen, options)[0]["foresight"][..., -4 * BEARINGS :].any()


def test_each_episode_draws_its_crowd_and_both_tiers_draw_the_same():
    def sizes(tier):
        with closing(active_pose(2, **FAST | {"tier": tier, "fewest_people": 3, "foresight": True})) as env:
            seen = flown(env, "greedy", 5)[-1].observation.obs
            assert max(np.abs(part).max() for part in seen.values()) < 1000
            present = env._people[..., 0] < ABSENT / 2
            assert not env._belief.visible[~present].any()
            return present.sum(1).tolist()

    options = Options.check({"people": 6, "fewest_people": 3})
    assert {options.crowd_size(seed) for seed in range(50)} == {3, 4, 5, 6}
    assert sizes("pixels") == (drawn := sizes("keypoints")) and len(set(drawn)) == 2


def test_no_camera_gives_way_to_someone_who_is_not_there():
    env = active_pose(
        1, **FAST | {"fewest_people": 1, "keep_distance": True, "ring_radius": 80, "ring_height": 150}
    )
    seed = next(seed for seed in range(999) if env._options.crowd_size(seed) == 1)
    env.reset(np.arange(1), [seed])
    env._belief.places[0, 0, :2], before = 400, env._belief.positions.copy()
    env._move(np.zeros((1, 2, 3)))
    np.testing.assert_allclose(env._belief.positions, before)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"fewest_people": 8}, "at most `people`, which is 7"),
        ({"fewest_people": 2, "simulator": {"attach": [9000]}}, "reset that takes {people}"),
        ({"teacher": True, "aim": "learned"}, "needs `aim: rule`"),
        ({"detector": "a:b", "box_noise": True}, "either `box_noise` or `detector`"),
        ({"detector": {"threshold": 0.3}}, "name the detector in `model`"),
    ],
)
def test_options_that_do_not_go_together_are_refused(config, cause):
    with pytest.raises(ConfigError, match=cause):
        Options.check(config)
