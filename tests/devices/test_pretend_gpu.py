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
    assert list(cases) == ["qmix", "vdn", "dqn", "ppo", "mappo", "masac"]
    for name, found in cases.items():
        assert found["devices"] == dict.fromkeys(["learner", "perception", "policy"], "cuda:0"), name
        assert (found["update"], found["acting"], found["sending weights"]) == (0, 1, 1), name
        assert found["has_learned"] and (where == "here" or found["taking weights"] == 1), name
        assert 0 <= found["return"] <= 10, name


LATER_RUN = """
import pretend_gpu
pretend_gpu.install()
from harness import built, config_for

for share in (0, 1):
    with built(config_for("ppo", num_gpus_per_learner=share)) as trained:
        trained.train()
        trainer = trained.placement()["processes"][0]
        print(trainer["devices"]["learner"], repr(trainer["cuda_visible_devices"]))
print(pretend_gpu.asked[0][0])  # a real torch goes by what was visible when it was first asked
"""


def test_a_run_on_the_cpu_leaves_the_gpu_to_a_later_one():
    assert run(sys.executable, "-c", LATER_RUN).stdout.splitlines() == ["cpu ''", "cuda:0 '0'", "None"]
