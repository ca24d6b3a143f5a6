import re
import struct
import time

import numpy as np
import psutil
import pytest

import marl
from marl.binaries.crowd_sim import crowd
from marl.binaries.crowd_sim.commands import Scene
from marl.binaries.crowd_sim.render import Camera, mask_color, render
from marl.errors import UnrealCVError, UnrealCVTimeout
from marl.simulators import UnrealCVClient, decode_image
from marl.simulators.geometry import camera_axes


@pytest.fixture(scope="module")
def simulator():
    with marl.Simulator(["marl-crowd-sim", "-cvport", "{port}", "-RenderOffScreen"]) as running:
        yield running


@pytest.fixture
def client(simulator):
    with UnrealCVClient(simulator.port) as connected:
        yield connected


def joints(client):
    return np.array(client.request("vget /human/person_0/3d_keypoint").split(), float).reshape(14, 3)


def test_it_listens_on_loopback_alone(simulator):
    assert {each.laddr.ip for each in psutil.Process(simulator.pid).net_connections()} == {"127.0.0.1"}


def test_the_official_client_drives_it(simulator):
    import unrealcv

    official = unrealcv.Client(("127.0.0.1", simulator.port))
    assert official.connect()
    try:
        assert official.request(["vset /camera/0/size 64 48", "vset /camera/0/location -500 0 200"]) == [
            "ok",
            "ok",
        ]
        assert official.request("vget /camera/0/location") == "-500.000 0.000 200.000"
        png, bmp = (decode_image(official.request(f"vget /camera/0/lit {kind}")) for kind in ("png", "bmp"))
        assert png.shape == (48, 64, 4) and (png == bmp).all()
        assert "person_0" in official.request("vget /objects").split()
    finally:
        official.disconnect()


def test_joints_masks_and_depth_agree(client):
    client.request("vset /crowd/reset 3 1")
    body = joints(client)
    place, rotation = body.mean(0) + np.array([-250, -60, 110]), (-20, 10, 15)
    setup = [
        "size 320 240",
        "location {:.3f} {:.3f} {:.3f}".format(*place),
        "rotation {} {} {}".format(*rotation),
    ]
    client.request_batch([f"vset /camera/0/{each}" for each in setup])
    mask, depth = (
        decode_image(client.request(f"vget /camera/0/{each}")) for each in ("object_mask bmp", "depth npy")
    )
    forward, right, up = camera_axes(*rotation) @ (body - place).T
    pixels = (120 - 160 * up / forward).astype(int), (160 + 160 * right / forward).astype(int)
    color = list(map(int, re.findall(r"\d+", client.request("vget /object/person_0/color"))))
    assert (mask[pixels][:, 2::-1] == color[:3]).all()
    assert ((depth[pixels] < forward) & (depth[pixels] > forward - 70)).all()


def test_a_bmp_has_the_plugins_layout(client):
    client.request("vset /camera/0/size 5 3")
    bmp, png = client.request_batch(["vget /camera/0/lit bmp", "vget /camera/0/lit png"])
    assert len(bmp) == 58 + 60 and bmp[58:] == decode_image(png).tobytes()
    assert [struct.unpack_from("<i", bmp, at)[0] for at in (2, 10, 18, 22, 54)] == [54 + 60, 54, 5, -3, 60]


def test_it_listens_and_greets_before_its_level_has_loaded():
    with (
        marl.Simulator(["marl-crowd-sim", "-cvport", "{port}", "-loadtime", "60"]) as loading,
        UnrealCVClient(loading.port, timeout_s=0.1, start_timeout_s=0.5) as client,
        pytest.raises(UnrealCVTimeout, match="reply to 'vget /cameras'"),
    ):
        client.request("vget /cameras")


@pytest.mark.parametrize(("pawn", "heights"), [("flying", [300, 300]), ("walking", [364, 152])])
def test_camera_0_is_the_pawns_eyes_and_a_spawned_one_stays_where_it_is_put(pawn, heights):
    run = Scene(1, 0, pawn=pawn).execute
    assert run("vset /objects/spawn FusionCameraActor one") == "one"
    assert [run(f"vset /camera/{id}/location 10 20 300") for id in (0, 1)] == ["ok", "ok"]
    assert run("vget /object/Pawn/location") == "10.000 20.000 300.000"
    for height in heights:
        assert run("vget /camera/0/location") == f"10.000 20.000 {height}.000"
        assert run("vget /camera/1/location") == "10.000 20.000 300.000"
        for _ in range(10):
            run("vset /action/game/step")


def test_unreal_handedness():
    np.testing.assert_allclose(camera_axes(0, 90), [[0, 1, 0], [-1, 0, 0], [0, 0, 1]], atol=1e-12)
    np.testing.assert_allclose(camera_axes(90, 0)[0], [0, 0, 1], atol=1e-12)


@pytest.mark.parametrize(("x", "yaw", "front"), [(-400.0, 0.0, 0), (500.0, 180.0, 1)])
def test_the_nearer_person_hides_the_farther(x, yaw, front):
    pair = crowd.Crowd(2, seed=0)
    pair.joints -= pair.joints[:, 1:2] - [[[0, 0, 150]], [[100, 0, 150]]]  # necks on one line
    view = render(pair, Camera((x, 0.0, 150.0), (0.0, yaw, 0.0)))
    assert view.object_mask[120, 160] & 0xFFFFFF == int.from_bytes(mask_color(front))


def test_time_moves_by_fixed_steps_and_a_seed_repeats(client):
    def walk():
        client.request_batch(["vset /crowd/reset 5 7", *["vset /action/game/step"] * 20])
        return joints(client)

    first = walk()
    time.sleep(0.4)
    assert (joints(client) == first).all() and (walk() == first).all()
    client.request("vset /action/game/resume")
    time.sleep(0.4)
    client.request("vset /action/game/pause")
    assert np.abs(joints(client) - first).max() > 5


@pytest.mark.parametrize(
    "command",
    [
        "",
        "vget",
        "vget /nothing",
        "vget /camera/70/fov",
        "vset /camera/0/fov 1e-05",
        "vset /camera/0/size 0 9",
        "vset /camera/0/location 1 2",
        "vget /object/ghost/color",
        "vget /camera/0/lit gif",
        "vset /crowd/reset 1 99",
    ],
)
def test_a_bad_command_is_an_error_and_it_goes_on(client, command):
    with pytest.raises(UnrealCVError, match=": error "):
        client.request(command)
    assert client.request("vget /camera/0/fov") == "90.000"
