"""Active pose with the user's own simulator build and pose model."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pose_models
import pytest
import torch
import unreal_like
from harness import active_pose, flown, mean_error, survivors, until

import marl
from marl.envs.active_pose.options import Options
from marl.envs.active_pose.tiers.driver import Driver
from marl.errors import ConfigError, WeightsError
from marl.simulators import UnrealCVClient

COMMAND = [sys.executable, unreal_like.__file__, "unrealcv.ini"]
BUILD = {
    "commands": {"joints": "vbp {person} GetBones"},
    "joints": unreal_like.BONES,
    "people": "BP_Walker_C_{index}",
    "origin": unreal_like.ORIGIN.tolist(),
}


def test_a_build_with_an_ini_a_slow_start_its_own_names_and_no_step_command():
    build = BUILD | {"command": COMMAND, "ini": "unrealcv.ini"}
    with closing(active_pose(2, people=3, simulator=build)) as env:
        before = env._people.copy()
        assert mean_error(flown(env, "formation", 12)[6:]) < 40
        assert np.abs(env._people - before)[0].max() > 30 and np.abs(env._people).max() <= 500
        pids = [driver._simulator.pid for driver in env._tier.drivers]
        still = env._people.copy()
        env.reset(np.arange(2), [0, 1])
        assert (env._people == still).all()  # it is paused between steps
    assert len(set(pids)) == 2 and not survivors(pids)


def test_attaching_again_goes_by_the_unix_socket_and_a_wrong_description_is_refused():
    with marl.Simulator(COMMAND, ini="unrealcv.ini") as running:
        build = BUILD | {"attach": [running.port], "step_s": 0.01}
        for wrong, cause in [
            ({"commands": {}}, r"3d_keypoint.*Can not find a handler\nCheck that env_config.simulator"),
            ({"joints": "coco17"}, "The pose should be 51 numbers, but came as 45"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                active_pose(1, people=3, simulator=build | wrong)
            until(Path(f"/tmp/unrealcv_{running.port}.socket").exists)
        with pytest.raises(ConfigError, match="each env needs its own"):
            active_pose(2, people=3, simulator=build)
        with closing(active_pose(1, people=3, simulator=build)) as env:
            env.restart(0)
            assert mean_error(flown(env, "formation", 12)[6:]) < 40
            assert len(env._tier.drivers[0]._client.request("vget /cameras").split()) == 4  # with the pawn
        assert not running.ended()


@pytest.fixture(scope="module")
def running():
    with marl.Simulator(["marl-crowd-sim", "-cvport", "{port}"]) as simulator:
        yield simulator


def test_the_pawn_is_flown_if_that_is_asked_for_or_no_camera_can_be_spawned(running, caplog):
    with UnrealCVClient(running.port) as client:
        present = len(client.request("vget /cameras").split())
    count, no_spawn = max(present, 2), {"spawn": "vset /nothing"}

    def driver(cameras, **build):
        options = Options.check({"cameras": cameras, "simulator": {"attach": [running.port], **build}})
        return closing(Driver(options, 0))

    with driver(count, first_camera=0) as asked:
        assert asked._cameras == range(count) and not caplog.text
    with driver(count, commands=no_spawn) as forced:
        assert (
            forced._cameras == range(count) and "Falling back to camera 0, the player's pawn" in caplog.text
        )
    with pytest.raises(ConfigError, match="vset /nothing"):
        driver(count + 1, commands=no_spawn)


@pytest.fixture
def error_with(running):
    commands = {"reset": "vset /crowd/reset {seed} {people}", "step": "vset /action/game/step"}

    def error(**about):
        config = {"simulator": {"attach": [running.port], "commands": commands}, "people": 1}
        with closing(active_pose(1, pose_model=pose_models.ABOUT | about, **config)) as env:
            assert len(env._options.joints) == 12  # those that the two have in common
            return mean_error(flown(env, "formation", 25)[10:])

    return error


@pytest.mark.filterwarnings("ignore")
def test_every_kind_of_pose_model_finds_the_same_pose(error_with):
    model, example = pose_models.Coco().eval(), (torch.zeros(4, 3, 64, 64),)
    torch.save({"state_dict": model.state_dict()}, "weights.pth")
    torch.jit.trace(model, example).save("script.pt")
    torch.export.save(torch.export.export(model, example), "fixed_batch.pt2")
    torch.onnx.export(model, example, "pose.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    expected = error_with(model="pose_models:Coco", weights="weights.pth")
    assert expected < 20
    for file in ("script.pt", "fixed_batch.pt2", "pose.onnx"):
        assert error_with(model=file) == pytest.approx(expected, rel=0.02)
    assert error_with(model=pose_models.Heatmaps) == pytest.approx(expected, rel=0.1)
    with pytest.raises(WeightsError, match=r"holds only weights(.|\n)*load_model\(Net, weights=FILE\)"):
        marl.load_model("weights.pth")


def test_a_wrong_order_of_channels_or_joints_shows_and_a_wrong_shape_is_refused(error_with):
    assert error_with(model="pose_models:Coco", channels="bgr") > 80
    assert error_with(model="pose_models:Coco", joints=pose_models.COCO17[::-1]) > 200
    with pytest.raises(ConfigError, match=r"names 12 joints.*It gave \[\[2, 17, 3\]\]"):
        error_with(model="pose_models:Coco", joints=pose_models.COCO17[5:])
    with pytest.raises(ConfigError, match=r"does not take a float32 batch of shape \[2, 3, 256, 192\]"):
        error_with(model="pose_models:Coco", input_size=[192, 256])


def test_the_keypoint_tier_errs_as_the_model_in_use_does():
    def error(channels):
        about = pose_models.ABOUT | {"model": "pose_models:Coco", "channels": channels}
        with closing(
            active_pose(4, people=1, pose_model=about, tier="keypoints", calibration_views=600)
        ) as env:
            return mean_error(flown(env, "formation", 25)[10:])

    assert error("bgr") > 3 * error("rgb")
