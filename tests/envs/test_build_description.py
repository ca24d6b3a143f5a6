"""Bones by name or index, and resets for each person, up to the description of Active3DPose's build."""

import json
import os
import re
import shlex
import sys
from contextlib import closing
from pathlib import Path

import active3dpose_like
import numpy as np
import pytest
import yaml
from harness import ROOT, active_pose, flown, mean_error, until

from marl.envs.active_pose.options import Options
from marl.envs.active_pose.tiers.replies import read_joints
from marl.envs.active_pose.tiers.templates import reset_commands, spare_people
from marl.errors import ConfigError, UnrealCVRefusal

PLACES = {"Bip01 Spine 2": [1, 2, 3], "hand_l": [4, 5, -6e-7], "Head": [7, 8, 9]}
AXES = {name: {"Z": z, "Y": y, "X": x} for name, (x, y, z) in PLACES.items()}
ENTRIES = [{"KpScreen": {"X": 0, "Y": 0, "Z": 0}, "Name": name, "KpWorld": at} for name, at in AXES.items()]
PLAIN = "1 2 3 4 5 -6e-7 7 8 9"
WANTED, EXPECTED = ["head", "left_wrist"], [PLACES["Head"], PLACES["hand_l"]]


@pytest.mark.parametrize(
    "reply",
    [
        ENTRIES,
        PLACES,
        AXES,
        {"Bones": json.dumps(ENTRIES)},
        [{"BoneName": name, "Location": place} for name, place in PLACES.items()],
        [{"name": name, **place} for name, place in AXES.items()],
    ],
)
def test_bones_are_picked_from_json_by_name_or_index(reply):
    for joints in ({"left_wrist": "hand_l", "head": "head"}, {"left_wrist": 1, "head": 2, "nose": 99}):
        assert read_joints(json.dumps(reply), joints, WANTED).tolist() == EXPECTED


@pytest.mark.parametrize(
    "reply", [PLAIN, f"[{PLAIN.replace(' ', ',')}]", "X=1 Y=2 Z=3 X=4 Y=5 Z=-6e-7 X=7 Y=8 Z=9"]
)
def test_bones_without_names_go_by_index_or_by_a_list(reply):
    for joints in ({"left_wrist": 1, "head": 2}, ["spine", "left_wrist", "head"]):
        assert read_joints(reply, joints, WANTED).tolist() == EXPECTED


def test_a_list_covers_every_bone_and_goes_by_name_if_the_reply_has_its_names():
    reply, wanted = json.dumps(ENTRIES), ["head", "hand_l"]
    assert read_joints(reply, [*wanted, "spine"], wanted).tolist() == EXPECTED
    assert read_joints(reply, ["spine", "left_wrist", "head"], WANTED).tolist() == EXPECTED
    with pytest.raises(UnrealCVRefusal, match=r"should be 6 numbers.*as a mapping"):
        read_joints(reply, wanted, wanted)


@pytest.mark.parametrize(
    ("reply", "bone", "cause"),
    [
        (json.dumps(ENTRIES), "hand_r", "no bone named 'hand_r', for head. Did you mean 'hand_l'"),
        (json.dumps(ENTRIES), 3, "3 bones, so none has index 3, for head"),
        (PLAIN, "Head", "pick them by index"),
        ("1 2 3 4", 0, "3 numbers a bone, but came as 4"),
    ],
)
def test_a_missing_bone_is_named(reply, bone, cause):
    with pytest.raises(UnrealCVRefusal, match=cause):
        read_joints(reply, {"head": bone}, ["head"])


def described(options=None, **build):
    return Options.check({"simulator": {"attach": [1], **build}, **(options or {})}, "env_config.")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        ({"joints": {"head": -1}}, "head needs a bone's name, or its index from 0, and not -1"),
        ({"joints": {"head": True}}, "not True"),
        ({"joints": "coco"}, "a mapping of joints to bones"),
        ({"commands": {"reset": {"a": 1}}}, "commands.reset cannot be"),
    ],
)
def test_a_bad_description_is_refused(build, cause):
    with pytest.raises(ConfigError, match=cause):
        described(**build)


def test_the_order_of_a_mapping_does_not_matter():
    assert described(joints={"neck": 0, "head": 1}).joints == described(joints={"head": 1, "neck": 0}).joints


def test_a_reset_repeats_with_its_seed_and_keeps_people_apart():
    reset = ['begin {seed} {people} {"json": 1}', "{person} {x} {y} {z} {-2..-1} {0.00001..0.00002}"]
    options = described(
        {"people": 20, "pillars": [[0, 0, 100]]},
        commands={"reset": reset},
        people="{number}",
        origin=[1000, -500, 0],
        start_radius=400,
    )
    first, again, other = (reset_commands(options.simulator, options, seed, range(20)) for seed in (5, 5, 6))
    assert first == again and first[1:] != other[1:] and first[0] == 'begin 5 20 {"json": 1}'
    assert "e" not in "".join(first[1:])
    number, x, y, z, whole, small = np.array([each.split() for each in first[1:]], float).T
    assert number.tolist() == list(range(1, 21)) and (z == number - 1).all() and set(whole) == {-2, -1}
    assert 1e-5 <= small.min() < small.max() <= 2e-5
    places = (x - 1000) + 1j * (y + 500)
    assert abs(places).min() >= 140 and abs(places).max() <= 400
    assert abs(places[:, None] - places)[np.triu_indices(20, 1)].min() >= 80


@pytest.mark.parametrize("people", ["a.{number}", ["a.1", "a.2", "a.3", "a.10"]])
def test_spares_are_the_people_who_are_there_and_not_needed(people):
    objects = ["Floor", "a.1", "a.2", "a.10", "a.2_hat", "ab4"]
    assert spare_people(described({"people": 2}, people=people).simulator, 2, objects) == ["a.10"]


def test_the_documented_description_drives_a_build_like_active3dposes():
    page = (ROOT / "docs/active-pose-own.md").read_text()
    config = yaml.safe_load(re.search(r"### Active3DPose.*?```yaml\n(.*?)```", page, re.S)[1])["env_config"]
    build = config["simulator"]
    build["command"].remove("-graphicsadapter={gpu}")
    binary, ini = Path(build["command"][0]), Path(build["ini"])
    binary.parent.mkdir(parents=True)
    binary.write_text(
        f"#!/bin/sh\nexec {shlex.join([sys.executable, active3dpose_like.__file__, str(ini.parent)])}"
    )
    binary.chmod(0o755)
    ini.write_text(found := "[UnrealCV.Core]\nport=9000\nwidth=320\nheight=240")
    del config["pose_model"]
    with closing(active_pose(1, **config)) as env:
        starts = []
        for seed in (1, 2, 1):
            env.reset(np.arange(1), [seed])
            starts.append(env._people.copy())
        assert (starts[0] == starts[2]).all() and np.abs(starts[0] - starts[1]).max() > 100
        assert len(env._options.joints) == 12 and mean_error(flown(env, "formation", 10)[5:]) < 40
        assert (np.abs(env._people - starts[0])[0].max(-1) > 10).all()  # everyone walks
        driver = env._tier.drivers[0]
        assert len(set(driver.colors)) == config["people"] == 4
        driver._client.close()
        build |= {"command": None, "attach": [driver._simulator.port]}
        until(lambda: list(binary.parent.glob("*.socket")))
        with closing(active_pose(1, **config)) as attached:  # the spares have gone, and the cameras are there
            assert attached._belief.visible.any()
    sent = Path("commands.txt").read_text().splitlines()
    assert [each for each in sent if "destroy" in each] == [f"vbp human{n} destroy" for n in range(5, 11)]
    assert [each.split()[-1] for each in sent if "spawn" in each] == ["1", "2", "3"]
    assert {each for each in sent if "/camera/0/" in each} == {
        "vset /camera/0/location -1120.000 330.000 1130.000"
    }
    assert {each.split()[-1] for each in sent if re.match(r"vset /object/\w+/location", each)} == {"212.150"}
    assert ini.read_text() == found and sorted(os.listdir(ini.parent)) == [binary.name, ini.name]
