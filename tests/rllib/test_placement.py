"""What processes really get, directly and under Tune."""

import os
from pathlib import Path

import psutil
import pytest
import ray
import torch
from fakes import ECHO_SERVER, notes, save_on_cuda
from harness import built, config_for, learn, survivors, trainer_for
from ray import tune

import marl
from marl.algorithms import PPO
from marl.cluster.compat import loopback_only
from marl.devices import inventory
from marl.envs.games import CueMatching
from marl.errors import PlacementError
from marl.simulators import UnrealCVClient


def tuned(config):
    run = tune.RunConfig(stop={"training_iteration": 1}, storage_path=os.path.abspath("tune"), verbose=0)
    results = tune.Tuner(PPO, param_space=config, run_config=run).fit()
    assert not results.errors
    return results


@pytest.fixture
def eight_gpus(monkeypatch):
    gpus = [inventory.GPU(str(i), i, f"GPU-{i}abc") for i in range(8)]
    monkeypatch.setattr(inventory, "installed_gpus", lambda: gpus)


@pytest.mark.parametrize(
    ("visible", "first"),
    [
        (None, "0"),
        pytest.param("4,6", "4", marks=pytest.mark.slow),
        pytest.param("GPU-5abc", "GPU-5abc", marks=pytest.mark.slow),
    ],
)
def test_with_no_remote_runners_the_sampling_process_holds_the_share(visible, first, eight_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    config = config_for("ppo", "fakes:Recorded", num_gpus_per_env_runner=0.5, devices={"perception": "cpu"})
    with built(config) as direct:
        assert direct.placement()["processes"][0]["gpu_share"] == 0.5
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible
    tuned(config)
    here, trial = notes(".", "env")
    assert here["pid"] == os.getpid() != trial["pid"]
    assert here["visible"] == trial["visible"] == first
    assert trial["cwd"] == os.getcwd()
    assert PPO.default_resource_request(config).bundles == [{"CPU": 1, "GPU": 0.5}]


@pytest.mark.parametrize("visible", ["", "-1"])
def test_hidden_gpus_are_refused_alike_and_the_value_is_quoted(visible, eight_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    config = config_for("ppo", num_gpus_per_env_runner=0.5)
    for launch in (PPO, tuned):
        with pytest.raises(PlacementError, match=f"CUDA_VISIBLE_DEVICES='{visible}'"):
            launch(config)


def test_tune_refuses_pins_and_trials_that_could_never_start():
    shares = {"num_env_runners": 2, "num_gpus_per_env_runner": 0.6, "simulated_gpus": 2}
    with pytest.raises(PlacementError, match="side by side"):
        tuned(config_for("ppo", **shares, devices={"runners": [0, 1]}))
    with pytest.raises(PlacementError, match="This would fit"):
        tuned(config_for("ppo", **shares | {"num_env_runners": 3}))


@pytest.mark.parametrize("share", [0.5, 1, 1.0])
def test_possible_shares_run(share):
    with built(
        config_for("ppo", "fakes:Recorded", num_gpus_per_env_runner=share, simulated_gpus=1)
    ) as trained:
        assert trained.train()["simulated_gpus"] == 1
    assert notes(".", "env")[0]["visible"] == "0"


def test_pinned_runners_point_their_simulators_at_the_renderers_number_for_their_gpu():
    def rendering(config):
        env = CueMatching()
        with marl.Simulator([*ECHO_SERVER, "-graphicsadapter={gpu}"]) as simulator:
            Path(f"runner{config.worker_index}").write_text(
                " ".join(UnrealCVClient(simulator.port).request_batch(["gpu", "arguments"]))
            )
        return env

    marl.register_env("rendering", rendering)
    shares = {"num_gpus_per_env_runner": 0.5, "simulated_gpus": 2}
    pins = {"runners": [1, 0], "render": [1, 0]}
    with trainer_for("ppo", "rendering", **shares, num_env_runners=2, devices=pins):
        assert Path("runner1").read_text() == "1 -graphicsadapter=0"
        assert Path("runner2").read_text() == "0 -graphicsadapter=1"
    with built(config_for("ppo", "rendering", **shares, devices={"runners": [1]})):
        assert Path("runner0").read_text() == "1 -graphicsadapter=1"


@pytest.mark.slow
def test_the_trainers_share_is_kept_from_the_runners():
    config = config_for(
        "ppo", num_env_runners=1, num_gpus_per_env_runner=0.5, num_gpus_per_learner=1, simulated_gpus=2
    )
    with built(config) as trained:
        assert [each["cuda_visible_devices"] for each in trained.placement()["processes"]] == ["0", "1"]
        with pytest.raises(PlacementError, match="others in this Ray cluster"):
            config.build_algo()


def test_remote_learners_hold_their_shares_learn_together_and_stay_on_loopback():
    shares = {"num_learners": 2, "num_gpus_per_learner": 0.5, "simulated_gpus": 2}
    with built(config_for("mappo", num_envs_per_env_runner=8, **shares)) as trained:
        learn(trained, goal=9.5)
        assert [each["cuda_visible_devices"] for each in trained.placement()["processes"]] == ["", "0", "0"]
        first, second = (
            r.get() for r in trained.learner_group.foreach_learner(lambda one: one.module.get_state())
        )
        assert all(
            (array == second["default_policy"][key]).all() for key, array in first["default_policy"].items()
        )
        sockets = [
            each
            for process in [psutil.Process(), *psutil.Process().children(True)]
            for each in process.net_connections()
        ]
    listening = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    assert listening == {"127.0.0.1"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose torch has no CUDA")
def test_an_envs_own_torch_load_gets_the_placement_and_the_cure():
    weights = str(save_on_cuda({"weight": torch.ones(1)}, "own.pth"))
    with pytest.raises(RuntimeError, match="deserialize object on a CUDA device") as caught:
        config_for(
            "qmix", "fakes:Careless", env_config={"weights": weights}, num_env_runners=1, simulated_gpus=2
        ).build_algo()
    where, *_, why = caught.value.__notes__
    assert "env 0 of runner 1" in where
    assert "no GPU share" in why and "CUDA_VISIBLE_DEVICES=''" in why and "marl.load_model" in why


@pytest.mark.slow
def test_the_callers_own_ray_is_used_and_left_running():
    ray.shutdown()
    with loopback_only():
        ray.init(address="local", num_cpus=3, num_gpus=1, include_dashboard=False)
    with built(config_for("ppo", num_env_runners=1, num_gpus_per_env_runner=1, simulated_gpus=1)) as trained:
        assert trained.placement()["available"] == {"cpus": 3, "gpus": 1}
        assert trained.env_runner_group.foreach_env_runner(lambda _: list(map(str, ray.get_gpu_ids()))) == [
            ["0"]
        ]
    with pytest.raises(PlacementError, match=r"ray.init\(num_gpus=2\)"):
        config_for("ppo", num_env_runners=1, simulated_gpus=2).build_algo()
    assert ray.cluster_resources()["CPU"] == 3


@pytest.mark.slow
def test_trials_side_by_side_share_one_ini_and_leave_nothing():
    ray.shutdown()
    runners = {"num_env_runners": 2, "num_envs_per_env_runner": 2, "num_cpus_per_env_runner": 0.5}
    config = config_for("ppo", "fakes:IniOnly", env_config={"crowd": 8}, step_timeout_s=120, **runners)
    results = tuned(config.training(lr=tune.grid_search([1e-3, 2e-3])))
    simulators = notes(".", "simulator")
    assert len({each["port"] for each in simulators}) == len(simulators) == len(notes(".", "close")) == 8
    assert all(each["reached"] == each["child"] for each in simulators)
    assert not survivors([each["child"] for each in simulators])
    assert [len(list(Path(result.path).glob("logs/simulator-*"))) for result in results] == [4, 4]
