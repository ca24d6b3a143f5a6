import random

import pytest

from marl.config.algorithm_settings import SETTINGS
from marl.devices.inventory import Inventory, Node, named_gpus
from marl.devices.plan import make_plan
from marl.errors import ConfigError, PlacementError


def plan(gpus=2, cpus=16, nodes=1, algorithm="qmix", **settings):
    node = Node(cpus, tuple(named_gpus(list(map(str, range(gpus))))))
    return make_plan(SETTINGS[algorithm].check(settings).request(), Inventory((node,) * nodes, "a test"))


def visible(**settings):
    return [process["cuda_visible_devices"] for process in plan(**settings).to_json()["processes"]]


def test_one_gpu_fills_before_the_next():
    assert visible(num_env_runners=3, num_gpus_per_env_runner=0.5) == ["", "0", "0", "1"]
    assert visible(gpus=4, num_env_runners=2, num_gpus_per_env_runner=2) == ["", "0,1", "2,3"]
    assert visible(gpus=1, num_env_runners=3, num_gpus_per_env_runner=1 / 3) == ["", "0", "0", "0"]


def test_learners_and_evaluation_count():
    shares = {"num_env_runners": 2, "num_gpus_per_env_runner": 0.5, "num_gpus_per_learner": 0.5}
    assert visible(**shares, evaluation_num_env_runners=1) == ["0", "0", "1", "1"]
    assert visible(**shares, num_learners=2) == ["", "0", "0", "1", "1"]
    with pytest.raises(PlacementError, match=r"Wanted: 2\.5 GPUs"):
        plan(**shares, num_learners=2, evaluation_num_env_runners=1)


def test_each_gpu_gets_a_model_server_within_its_runners_shares():
    def servers(**settings):
        processes = plan(num_env_runners=3, perception_sharing="gpu", **settings).to_json()["processes"]
        return [
            (each["cuda_visible_devices"], each["gpu_share"], len(each["serves"])) for each in processes[4:]
        ]

    assert servers(num_gpus_per_env_runner=0.5) == [("0", 1, 2), ("1", 0.5, 1)]
    assert servers(gpus=0, cpus=2, nodes=2) == [("", 0, 2), ("", 0, 1)]
    assert servers(local=True) == []


def test_every_algorithm_is_placed_alike():
    plans = [plan(algorithm=name, num_gpus_per_env_runner=0.5).to_json() for name in SETTINGS]
    assert all(each == plans[0] for each in plans)
    (trainer,) = plans[0]["processes"]
    assert trainer["gpu_share"] == 0.5
    assert trainer["devices"] == {"perception": "cuda:0", "policy": "cpu", "learner": "cpu"}


@pytest.mark.parametrize(
    ("gpus", "runners", "learner", "share"),
    [
        (0, 2, 0, 0),
        (1, 2, 0, 0.5),
        (2, 3, 0, 0.5),
        (4, 2, 0, 1),
        (1, 3, 0, 0.3333),
        (1, 2, 0.5, 0.25),
        (2, 4, 1, 0.25),
    ],
)
def test_auto_splits_what_there_is(gpus, runners, learner, share):
    made = plan(gpus, num_env_runners=runners, num_gpus_per_env_runner="auto", num_gpus_per_learner=learner)
    assert made.find("runner", 1).demand.gpus == share


def test_auto_does_not_fall_back_when_the_learner_takes_every_gpu():
    with pytest.raises(PlacementError, match="num_gpus_per_learner="):
        plan(1, num_env_runners=2, num_gpus_per_env_runner="auto", num_gpus_per_learner=1)


@pytest.mark.parametrize("share", [1.5, -1, float("nan"), float("inf"), 0.00001, True, "half"])
@pytest.mark.parametrize("key", ["num_gpus_per_env_runner", "num_gpus_per_learner"])
def test_impossible_shares_are_refused_as_they_are_read(key, share):
    with pytest.raises(ConfigError, match=key):
        SETTINGS["ppo"].check({key: share})


def test_pins():
    shares = {"num_env_runners": 2, "num_gpus_per_env_runner": 0.5}
    assert visible(**shares, devices={"runners": [1, 0]}) == ["", "1", "0"]
    assert visible(**shares, devices={"runners": [0, 0]}, num_gpus_per_learner=1) == ["1", "0", "0"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": {"runners": [0, 2]}}, "2 GPUs are visible"),
        ({"devices": {"runners": [0]}}, "one GPU for each of 2"),
        ({"devices": {"runners": [0, 1]}, "nodes": 2}, "2 nodes"),
        ({"devices": {"runners": [0, 0]}, "num_gpus_per_env_runner": 1}, "num_gpus_per_env_runner=0.5"),
        ({"devices": {"runners": [0, 1]}, "num_gpus_per_env_runner": 0}, "hold no GPU"),
        ({"devices": {"perception": "cuda:1"}}, "holds 1 GPUs"),
        ({"devices": {"policy": "cuda"}, "num_gpus_per_env_runner": 0}, "holds 0 GPUs"),
    ],
)
def test_impossible_devices_are_refused(settings, message):
    with pytest.raises(PlacementError, match=message):
        plan(**{"num_env_runners": 2, "num_gpus_per_env_runner": 0.5, **settings})


def test_every_suggestion_fits():
    dice, refused = random.Random(0), 0
    for _ in range(200):
        settings = {"gpus": dice.randrange(4), "cpus": dice.choice([2, 8]), "nodes": dice.choice([1, 2])}
        for key in ("num_env_runners", "num_learners", "evaluation_num_env_runners"):
            settings[key] = dice.randrange(4)
        for key in ("num_gpus_per_env_runner", "num_gpus_per_learner", "num_cpus_per_learner"):
            settings[key] = dice.choice([0, 0.3, 0.6, 1, 2])
        try:
            plan(**settings)
        except PlacementError as error:
            refused += 1
            advice = dict(word.split("=") for word in str(error).split("This would fit: ")[1].split())
            plan(**settings | {key: float(value) for key, value in advice.items()})
    assert refused > 100
