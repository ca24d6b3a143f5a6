"""What marl does on a GPU, on a pretend GPU that refuses mixed devices and counts each wait for it."""

import json
import sys
from pathlib import Path

import pytest
from harness import run

SCRIPT = Path(__file__).parents[1] / "support/on_gpu.py"


@pytest.mark.parametrize("where", ["here", "remote"])
def test_every_algorithm_trains_resumes_and_evaluates_with_the_fewest_waits(where):
    printed = run(sys.executable, SCRIPT, where, PRETEND_GPU="1").stdout.splitlines()
    cases = {name: each for line in printed if line[:1] == "{" for name, each in json.loads(line).items()}
    assert list(cases) == (["qmix", "vdn", "dqn", "ppo", "mappo", "masac"] if where == "here" else ["mappo"])
    for name, found in cases.items():
        assert found["devices"] == dict.fromkeys(["learner", "perception", "policy"], "cuda:0"), name
        assert (found["update"], found["acting"], found["sending weights"]) == (0, 1, 1), name
        assert found["has_learned"] and found["taking weights"] == 1, name
        assert found["return"] == found["return on the CPU"] > 0, name


LATER_RUN = """
import pretend_gpu
pretend_gpu.install()
from harness import trainer_for

for share in (0, 1):
    with trainer_for("ppo", num_gpus_per_learner=share, num_envs_per_env_runner=16, num_epochs=1) as trained:
        trained.train()
        trainer = trained.placement()["processes"][0]
        print(trainer["devices"]["learner"], repr(trainer["cuda_visible_devices"]))
print(pretend_gpu.asked[0][0])  # a real torch goes by what was visible when it was first asked
"""


def test_a_run_on_the_cpu_leaves_the_gpu_to_a_later_one():
    assert run(sys.executable, "-c", LATER_RUN).stdout.splitlines() == ["cpu ''", "cuda:0 '0'", "None"]


SECOND_CARD = """
import pretend_gpu, pytest, torch
pretend_gpu.install()
from harness import trainer_for

settings = {"num_envs_per_env_runner": 16, "num_epochs": 1, "min_sample_timesteps_per_iteration": 1}
with trainer_for("ppo", **settings):  # CUDA counts both cards
    pass
with trainer_for("ppo", num_gpus_per_env_runner=0.5, num_gpus_per_learner=0.5, **settings,
                 devices={"runners": [1], "policy": "auto"}) as trained:
    assert "total_loss" in next(iter(trained.train()["learners"].values()))
    trainer = trained.placement()["processes"][0]
    print(trainer["cuda_visible_devices"], *trainer["devices"].values(), trainer["notes"])
with pytest.raises(RuntimeError, match="both cuda:0 and cuda:1"):
    torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")
"""


@pytest.mark.slow
def test_a_learner_trains_on_the_second_card_after_cuda_has_counted_both():
    assert run(sys.executable, "-c", SECOND_CARD).stdout == "1 cuda:1 cuda:1 cuda:1 []\n"
