"""A real Ray cluster of two nodes, on loopback."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from fakes import notes
from harness import MARL, environment, lines, survivors, until

CLUSTER = """
import sys
from ray.cluster_utils import Cluster
from marl.cluster.compat import loopback_only

with loopback_only():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
worker = cluster.add_node(num_cpus=2)
print(cluster.address, flush=True)
for line in sys.stdin:
    if worker:
        worker = cluster.remove_node(worker, allow_graceful=False)
    else:
        worker = cluster.add_node(num_cpus=2)
    print("done", flush=True)
cluster.shutdown()
"""
SCENE = """
from pathlib import Path
import ray
from fakes import Founding, note
import torch

def make(folder):
    note(folder, "code", file=__file__, node=ray.get_runtime_context().get_node_id())
    return Founding(folder, weights=Path(__file__).with_name("reader.pth"))
"""


@pytest.mark.slow
def test_training_goes_on_when_a_node_is_killed_and_takes_a_new_one(tmp_path):
    import torch

    Path("project").mkdir()
    Path("project/scene.py").write_text(SCENE)
    torch.save({"weight": torch.eye(5)}, "project/reader.pth")
    settings = {"algorithm": "mappo", "env": "scene:make", "env_config": {"folder": str(tmp_path)}, "seed": 0}
    settings |= {"num_env_runners": 2, "num_envs_per_env_runner": 2, "num_cpus_per_env_runner": 1.5}
    settings["ship_files"] = "*.pth"
    Path("project/id_rsa").write_text("private")
    Path("project/mine.yaml").write_text(
        json.dumps(settings | {"num_learners": 2, "num_cpus_per_learner": 0.5})
    )
    variables = environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": variables}

    def rows():
        assert trainer.poll() is None
        file = Path("run/metrics.jsonl")
        return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []

    def toggle_node():
        print(file=cluster.stdin, flush=True)
        cluster.stdout.readline()

    with subprocess.Popen([sys.executable, "-c", CLUSTER], cwd="/", **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        arguments = ["train", "mine.yaml", f"address={address}", "--out", tmp_path / "run"]
        with subprocess.Popen([*MARL, *arguments], cwd="project", env=variables) as trainer:
            try:
                until(rows)
                assert len({each["node"] for each in notes(".", "code")}) == 2
                Path("project/scene.py").unlink()  # from now on no node has the code
                toggle_node()
                until(lambda: rows()[-1]["events"].keys() >= {"runner_restart", "learner_restart"})
                count = len(rows())
                until(lambda: len(rows()) > count + 1)
                toggle_node()
                until(lambda: len({each["node"] for each in notes(".", "code")}) == 3)
                until(lambda: rows()[-1]["episode_return"] > 9)
                copy = Path(notes(".", "code")[-1]["file"]).parent
                assert not (copy / "reader.pth").is_symlink()
            finally:
                trainer.send_signal(signal.SIGTERM)
        assert not copy.exists() and Path("project/id_rsa").exists()
    assert lines("run/events.jsonl")[0]["files"] == ["reader.pth", "scene.py"]
    assert trainer.returncode == 130 and "runtime_resources" in notes(".", "code")[-1]["file"]
    assert not survivors([each["child"] for each in notes(".", "simulator")], patience_s=30)
    assert {row["weights_lag"] for row in lines("run/metrics.jsonl")} == {0}
