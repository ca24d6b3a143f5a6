import itertools
import sys
from contextlib import closing

import numpy as np
import pytest
from harness import active_pose, flown, mean_error, run

import marl
from marl.binaries.crowd_sim.crowd import Crowd
from marl.binaries.crowd_sim.render import Camera, mask_color, render
from marl.binaries.crowd_sim.scenes import SCENES
from marl.envs.active_pose import ActivePose, flight, rewards
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.tiers import calibration, driver
from marl.envs.active_pose.tiers.occlusion import cast_rays
from marl.envs.active_pose.vision.crops import find_boxes
from marl.envs.active_pose.vision.pose_net import CROP, WEIGHTS, PoseNet
from marl.envs.active_pose.vision.triangulation import in_view, project, triangulate
from marl.errors import ConfigError
from marl.simulators.geometry import camera_axes

FAST = {"tier": "keypoints", "calibration_views": 3000}


@pytest.fixture(scope="module")
def env():
    with closing(active_pose(2, evaluation=True, episode_steps=60, **FAST)) as made:
        yield made


def test_fixed_cameras_track_the_target_with_one_model_call_a_step(env, monkeypatch):
    sizes, model = [], env._tier.estimator._model
    monkeypatch.setattr(env._tier.estimator, "_model", lambda crops: sizes.append(len(crops)) or model(crops))
    steps = flown(env, "fixed", 60)
    assert sizes == [6] * 62 and not env.stand_in  # a reset looks twice; evaluation is always on pixels
    assert 5 < mean_error(steps) < 35
    assert [step.truncated.all() for step in steps] == [False] * 59 + [True]


def test_flying_away_costs_accuracy_and_reward(env):
    near, far = (flown(env, move, 60)[-30:] for move in (0, 20))  # 20 is back and down
    assert mean_error(far) > 1.3 * mean_error(near) and mean_error(far, "pck_20") < mean_error(near, "pck_20")
    assert np.mean([s.reward for s in far]) < np.mean([s.reward for s in near])


def test_ground_truth_never_reaches_the_actor(env, monkeypatch):
    honest, shot = flown(env, "greedy", 5)[-1], driver.Capture
    monkeypatch.setattr(driver, "Capture", lambda *parts: shot(*parts[:3], parts[3] + 50, parts[4] + 50))
    misled = flown(env, "greedy", 5)[-1]
    np.testing.assert_equal(misled.observation.obs, honest.observation.obs)
    assert (misled.reward < honest.reward).all() and (
        misled.observation.state != honest.observation.state
    ).any()


def test_the_keypoint_tier_plays_the_same_episodes_with_like_errors(env):
    fast = active_pose(2, **FAST)
    assert mean_error(flown(fast, 20, 60)) > 2 * mean_error(flown(fast, 0, 60))  # far and low is no refuge
    for player in ("fixed", "formation"):
        real, modelled = (mean_error(flown(each, player, 60)) for each in (env, fast))
        assert modelled == pytest.approx(real, rel=0.25)
    np.testing.assert_allclose(fast._joints, env._joints, atol=1e-3)
    assert fast.stand_in and mean_error(flown(fast, "formation", 60)) < 0.85 * mean_error(flown(fast, 0, 60))


@pytest.mark.parametrize("scene", ["crowd", "hall"])
def test_rays_hide_the_joints_that_the_renderer_hides(scene):
    options, random = Options.check({"scene": scene}), np.random.default_rng(0)
    crowd, color, pairs = Crowd(options.people, 0, SCENES[scene]), int.from_bytes(mask_color(0)), []
    for _ in range(100):
        crowd.step()
        positions, angles = calibration._random_cameras(crowd.joints[0].mean(0), options, random)
        axes, cameras = flight.view_axes(angles), zip(positions[0], angles[0], strict=True)
        masks = [
            render(crowd, Camera(tuple(at), (*turn, 0), 90, (160, 120))).object_mask for at, turn in cameras
        ]
        pixels = project(in_view(crowd.joints[:1], positions, axes), options)[0]
        _, hidden = cast_rays(crowd.joints[None], positions, axes, crowd.pillars, (80.0, 160.0, 120.0))
        pairs.append([hidden[0], calibration._hidden(pixels, masks, color)])
        for x, y, radius in crowd.pillars:
            assert np.hypot(*(crowd.people[:, :2] - [x, y]).T).min() > radius
            assert np.hypot(*(positions[0, :, :2] - [x, y]).T).min() > radius
    rays, drawn = np.swapaxes(pairs, 0, 1)
    assert drawn.mean() > 0.1 and (rays != drawn).mean() < 0.15 * drawn.mean()


@pytest.mark.parametrize("aim", ["rule", "learned"])
@pytest.mark.parametrize(("actions", "cameras"), [("discrete", 2), ("factored", 4), ("continuous", 5)])
def test_every_kind_of_control_can_hold_a_formation(actions, cameras, aim):
    made = active_pose(8, actions=actions, cameras=cameras, aim=aim, **FAST)
    seen = made.reset(np.arange(8), range(8))
    assert made.action_space.contains(made.baselines()["greedy"](seen)[0, 0])
    assert made.observation_space.contains({key: part[0, 0] for key, part in seen.obs.items()})
    formation, still = (mean_error(flown(made, player, 100)[40:]) for player in ("formation", 0))
    assert formation < (0.6 if aim == "learned" else 0.9) * still  # cameras that never turn lose the target


def test_noise_repeats_with_the_seed_and_smoothing_delays_a_move():
    def climb(**options):
        made = active_pose(1, actions="continuous", ring_height=100, **options, **FAST)
        return [step.observation.obs["own"][0, 0, 3] for step in flown(made, [0, 0, 1], 2)]

    assert climb() == pytest.approx([1.3, 1.6]) and climb(action_smoothing=0.5) == pytest.approx(
        [1.15, 1.375]
    )
    assert climb(action_noise=0.3) == climb(action_noise=0.3) != climb()


def test_fixed_cameras_stay_put_and_fly_back_when_noise_moves_them():
    for noise, slack in ((0, 1e-6), (0.3, 45)):
        made = active_pose(4, action_noise=noise, **FAST)
        flown(made, "fixed", 150)
        x, y, z = made._belief.positions.T
        assert np.abs(np.hypot(x, y) - 350).max() < slack > np.abs(z - 300).max()


def test_a_mask_may_be_a_little_off():
    mask = np.array([[0xFF102030, 0xFF131D30, 0xFF102034]], np.uint32)
    assert find_boxes(mask, np.array([0x102030], np.uint32)).tolist() == [[0, 0, 2, 1, 2]]


def test_distance_limits_are_counted_and_kept():
    def rush(**options):  # forward and down
        steps = flown(active_pose(64, violation_penalty=5, **options, **FAST), 11, 60)[20:]
        return (
            mean_error(steps, "near_person"),
            mean_error(steps, "near_camera"),
            np.mean([s.reward for s in steps]),
        )

    person, camera, reward = rush()
    assert person > 0.9 and camera > 0.5 and reward < -5
    kept = rush(keep_distance=True)
    assert kept[0] < person / 2 and kept[1] < camera / 10


def test_cameras_move_along_their_own_axes_within_the_walls_and_round_pillars():
    positions, moves = (
        np.array([[[0.0, 0, 210], [640, 0, 100], [-70, 180, 100]]]),
        np.array([[1, 1, 1], [1, 0, -1], [1, 0, 0]]),
    )
    moved = flight.fly(
        positions, np.array([[90.0, 0, 0]]), moves, np.zeros((1, 1, 3)), Options.check({"scene": "hall"})
    )
    np.testing.assert_allclose(moved[0], [[-30, 30, 220], [650, 0, 90], [-55, 180, 100]], atol=1e-4)
    np.testing.assert_allclose(flight.view_axes(np.array([-30.0, 70])), camera_axes(-30, 70), atol=1e-12)


def point(weights, subsets=(0b1111,), ransac_cm=0.0):
    origins = np.array([[[-100.0, 0, 0], [0, -100, 0], [0, -100, 30], [0, 0, 100]]])
    directions = np.array(
        [[[[1.0, 0, 0]], [[0, 1, 0]], [[0, 1, 0]], [[0, 0, -1]]]]
    )  # the third passes 30 above
    weights, prior = np.array(weights, float)[None, :, None], np.full((1, 1, 3), 7.0)
    return triangulate(origins, directions, weights, prior, 1e-9, np.array(subsets), ransac_cm)[0, :, 0]


def test_triangulation_follows_the_weights_and_the_subsets():
    np.testing.assert_allclose(point([1, 0, 0, 0]), [[7, 0, 0]], atol=1e-6)
    found = point([1, 1, 4, 0], subsets=[0b011, 0b101, 0b111])
    np.testing.assert_allclose(found, [[0, 0, 0], [0, 0, 24], [0, 0, 20]], atol=1e-6)


def test_ransac_drops_the_view_that_disagrees():
    np.testing.assert_allclose(point([1, 1, 4, 1]), [[0, 0, 20]], atol=1e-6)
    np.testing.assert_allclose(point([1, 1, 4, 1], ransac_cm=5.0), [[0, 0, 0]], atol=1e-6)


def test_smoothing_steadies_poor_views_and_does_not_lag_behind_good_ones():
    def error(player, smoothing):
        return mean_error(flown(active_pose(8, pose_smoothing=smoothing, **FAST), player, 60)[30:])

    assert error("greedy", 0.3) < 1.03 * error("greedy", 0)
    assert error(20, 0.6) < 0.95 * error(20, 0)  # 20 is back and down


@pytest.mark.parametrize("cameras", [2, 3, 4, 5])
class TestCtcr:
    def games(self, cameras, seed=0):
        subsets = rewards.coalitions(cameras)
        return subsets.tolist(), np.random.default_rng(seed).normal(size=(6, len(subsets)))

    def test_is_the_mean_contribution_over_all_orders(self, cameras):
        subsets, values = self.games(cameras)
        value, orders, total = (
            dict(zip(subsets, values[0], strict=True)),
            list(itertools.permutations(range(cameras))),
            np.zeros(cameras),
        )
        for order in orders:
            for place, camera in enumerate(order):
                before = sum(1 << each for each in order[:place])
                total[camera] += value.get(before | 1 << camera, 0) - value.get(before, 0)
        np.testing.assert_allclose(rewards.ctcr(values, cameras)[0], cameras * total / len(orders))

    def test_efficiency_and_linearity(self, cameras):
        (_, a), (_, b) = self.games(cameras), self.games(cameras, 1)
        np.testing.assert_allclose(rewards.ctcr(a, cameras).mean(1), a[:, -1])
        np.testing.assert_allclose(
            rewards.ctcr(a + 2 * b, cameras), rewards.ctcr(a, cameras) + 2 * rewards.ctcr(b, cameras)
        )

    def test_symmetry(self, cameras):
        subsets, values = self.games(cameras)
        swapped = [subsets.index(each & ~3 | (each & 1) << 1 | each >> 1 & 1) for each in subsets]
        paid = rewards.ctcr(values + values[:, swapped], cameras)
        np.testing.assert_allclose(paid[:, 0], paid[:, 1])

    def test_a_camera_that_adds_nothing_earns_nothing(self, cameras):
        subsets, values = self.games(cameras)
        without = dict(zip(subsets, values[0], strict=True))
        paid = rewards.ctcr(np.array([without.get(each & ~1, 0.0) for each in subsets]), cameras)
        assert paid[0] == pytest.approx(0) and (cameras == 2 or paid[1:].all())


def test_ctcr_shares_out_the_team_reward_and_pays_the_camera_that_flies_off_least():
    options, away = {"cameras": 4, "ransac_cm": 10, "pose_smoothing": 0.1, **FAST}, [20, 0, 0, 0]
    team, own = (
        np.array([s.reward for s in flown(active_pose(8, ctcr=ctcr, **options), away, 40)])
        for ctcr in (False, True)
    )
    np.testing.assert_allclose(own.mean(-1), team[..., 0])
    assert own[20:].mean((0, 1)).argmin() == 0


def test_world_dynamics_targets_are_the_next_step_in_each_cameras_frame():
    made = active_pose(2, world_dynamics=True, ring_height=200, **FAST)
    before, step = flown(made, [9, 1, 0], 6)[-2:]  # forward; up, to the ceiling; stay
    assert {name: each.shape[-1] for name, each in step.targets.items()} == {
        name: each["size"] for name, each in made.auxiliary_targets.items()
    }
    np.testing.assert_allclose(step.targets["own"][0, :, :3], [[0.3, 0, 0], [0, 0, 0], [0, 0, 0]], atol=1e-9)
    np.testing.assert_allclose(
        np.linalg.norm(step.targets["teammates"][0], axis=-1), [0, 0.3, 0.3], atol=1e-9
    )
    np.testing.assert_allclose(step.targets["target"], before.observation.obs["own"][..., 7:9], atol=0.12)
    assert (
        np.abs(step.targets["target"]).max() > 0.1 and (step.targets["reward"][..., 0] == step.reward).all()
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cameras": 1}, "env_config.cameras cannot be 1"),
        ({"people": 21}, "env_config.people cannot be 21"),
        ({"scene": "moon"}, "'open', 'crowd' or 'hall'"),
        ({"scene": "hall", "highest": 300}, "below the ceiling"),
        ({"ring_radius": 900}, "within `reach`"),
        ({"simulator": {"comand": "x"}}, "'env_config.simulator.comand'.*Did you mean 'command'"),
        ({"simulator": {}}, "env_config.simulator: give either `command` or `attach`"),
        ({"simulator": {"attach": ["nowhere"]}}, "attach.0 cannot be 'nowhere'"),
        ({"simulator": {"attach": [1], "joints": ["Bip01"]}}, "no joint has the same name"),
        ({"pose_model": {"channels": "bgr"}}, "name that in `model`"),
    ],
)
def test_bad_options_are_refused_before_any_simulator_starts(options, cause):
    with pytest.raises(ConfigError, match=cause):
        ActivePose(**options)


def test_the_weights_are_small_and_can_be_retrained():
    assert WEIGHTS.stat().st_size < 2_000_000
    options = ["--out", "new.safetensors", "--examples", 200, "--steps", 20]
    run(sys.executable, "-m", "marl.envs.active_pose.train_pose_net", *options)
    assert np.isfinite(
        marl.load_model(PoseNet, "new.safetensors")(np.zeros((1, CROP, CROP, 4), np.uint8))
    ).all()
