import sys

import numpy as np
import pytest
from harness import run

import marl
from marl.devices.context import Context, entered
from marl.envs.active_pose import ActivePose, flight, stage
from marl.envs.active_pose.pose_net import CROP, WEIGHTS, PoseNet
from marl.envs.active_pose.triangulation import triangulate
from marl.errors import ConfigError


@pytest.fixture(scope="module")
def env():
    with entered(Context(num_envs=2)):
        made = ActivePose(episode_steps=60)
    yield made
    made.close()


def episode(env, move=0, steps=60):
    env.reset(np.arange(2), [1, 2])
    return [env.step(np.full((2, 3), move)) for _ in range(steps)]


def test_fixed_cameras_track_the_target_with_one_model_call_a_step(env, monkeypatch):
    sizes, model = [], env._model
    monkeypatch.setattr(env, "_model", lambda crops: sizes.append(len(crops)) or model(crops))
    steps = episode(env)
    assert sizes == [6] * 62  # a reset looks twice
    assert 5 < np.mean([step.metrics["mpjpe_mm"] for step in steps]) < 35
    assert [step.truncated.all() for step in steps] == [False] * 59 + [True]


def test_flying_away_costs_accuracy_and_reward(env):
    near, far = (episode(env, move)[-30:] for move in (0, 20))  # 20 is back and down
    assert np.mean([s.metrics["mpjpe_mm"] for s in far]) > 1.3 * np.mean(
        [s.metrics["mpjpe_mm"] for s in near]
    )
    assert np.mean([s.reward for s in far]) < np.mean([s.reward for s in near])


def test_ground_truth_never_reaches_the_actor(env, monkeypatch):
    honest, shot = episode(env, 1, 5)[-1], stage.Shot
    monkeypatch.setattr(stage, "Shot", lambda frames, boxes, joints: shot(frames, boxes, joints + 50))
    misled = episode(env, 1, 5)[-1]
    assert (misled.observation.obs == honest.observation.obs).all()
    assert (misled.reward < honest.reward).all() and (
        misled.observation.state != honest.observation.state
    ).any()


def test_triangulation_follows_the_weights():
    origins = np.array([[[-100.0, 0, 0], [0, -100, 0], [0, -100, 30]]])
    directions = np.array([[[[1.0, 0, 0]], [[0, 1, 0]], [[0, 1, 0]]]])  # the third passes 30 above

    def point(*weights):
        return triangulate(
            origins, directions, np.array(weights)[None, :, None], np.full((1, 1, 3), 7.0), 1e-9
        )[0, 0]

    np.testing.assert_allclose(point(1, 1, 0), [0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(point(1, 1, 4), [0, 0, 20], atol=1e-6)
    np.testing.assert_allclose(point(1, 0, 0), [7, 0, 0], atol=1e-6)


def test_cameras_move_along_their_own_axes_within_the_walls():
    positions = np.array([[0.0, 0, 290], [640, 0, 100]])
    moved = flight.fly(positions, np.array([90.0, 0]), np.array([[1, 1, 1], [1, 0, -1]]))
    np.testing.assert_allclose(moved, [[-30, 30, 300], [650, 0, 90]], atol=1e-9)


def test_bad_options_are_refused_before_any_simulator_starts():
    with pytest.raises(ConfigError, match="cameras must be a whole number from 2 to 5"):
        ActivePose(cameras=1)


def test_the_weights_are_small_and_can_be_retrained():
    assert WEIGHTS.stat().st_size < 2_000_000
    options = ["--out", "new.safetensors", "--examples", 200, "--steps", 20]
    run(sys.executable, "-m", "marl.envs.active_pose.train_pose_net", *options)
    assert np.isfinite(
        marl.load_model(PoseNet, "new.safetensors")(np.zeros((1, CROP, CROP, 4), np.uint8))
    ).all()
