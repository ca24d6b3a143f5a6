"""2 runners x 4 envs, half a GPU each, and a model whose weights were saved on CUDA."""

import os

import pytest
import torch
from fakes import notes, save_on_cuda
from harness import built, config_for, survivors, trainer_for

SHARES = {
    "num_env_runners": 2,
    "num_envs_per_env_runner": 4,
    "num_gpus_per_env_runner": 0.5,
    "simulated_gpus": 1,
}


@pytest.fixture(autouse=True)
def _weights(_own_folder):
    save_on_cuda({"state_dict": {"module.weight": torch.eye(5)}}, "reader.pth")


@pytest.mark.parametrize("algorithm", ["qmix", "ppo", "dqn"])
def test_the_founding_case(algorithm):
    settings = SHARES | ({} if algorithm == "ppo" else {"epsilon": [[0, 1], [2000, 0.02]]})
    with (
        built(config_for(algorithm, "fakes:Founding", **settings))
        if algorithm == "qmix"  # one is enough for RLlib's adapter
        else trainer_for(algorithm, "fakes:Founding", **settings)
    ) as trained:
        *_, last = (trained.train()["env_runners"] for _ in range(10 if algorithm == "ppo" else 4))
        assert last["episode_return_mean"] > 8  # random play earns 2.5
        trainer, *runners = trained.placement()["processes"]
        assert os.environ["CUDA_VISIBLE_DEVICES"] == trainer["cuda_visible_devices"] == ""

    envs, simulators, models = (notes(".", kind) for kind in ("env", "simulator", "model"))
    assert sorted((env["runner_index"], env["env_index"]) for env in envs) == [
        (r, e) for r in (1, 2) for e in range(4)
    ]
    assert (
        len(simulators)
        == len({each["child"] for each in simulators})
        == len({each["port"] for each in simulators})
        == 8
    )
    assert sorted(model["pid"] for model in models) == sorted(runner["pid"] for runner in runners)
    assert {env["visible"] for env in envs} == {simulator["seen"] for simulator in simulators} == {"0"}
    assert len({env["pid"] for env in envs}) == 2 and os.getpid() not in {env["pid"] for env in envs}
    for runner in runners:
        assert (runner["gpu_share"], runner["envs"], len(runner["simulators"]), len(runner["models"])) == (
            0.5,
            4,
            4,
            1,
        )
    assert len(notes(".", "close")) == 8
    assert not survivors([each["child"] for each in simulators] + [runner["pid"] for runner in runners])


@pytest.mark.parametrize(("evaluators", "total"), [(0, 16), pytest.param(1, 12, marks=pytest.mark.slow)])
def test_evaluation_stays_on_runners_and_the_plan_counts_its_simulators(evaluators, total):
    settings = SHARES | {"num_gpus_per_env_runner": 0.25, "num_cpus_per_env_runner": 0.5}
    settings |= {"evaluation_interval": 1, "evaluation_num_env_runners": evaluators}
    with trainer_for("ppo", "fakes:Founding", **settings) as trained:
        assert trained.train()["evaluation"]["env_runners"]["num_episodes"] == 10
        planned = trained.placement()["envs"]
    envs = notes(".", "env")
    assert planned == len(envs) == len(notes(".", "simulator")) == total
    assert sum(env["evaluation"] for env in envs) == total - 8
    assert all(env["pid"] != os.getpid() and env["visible"] == "0" for env in envs)
    assert len({env["seed"] for env in envs}) == total
