"""Containers, schedulers, shared file systems and services, as a lab's cluster has them."""

import errno
import fcntl
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import closing
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pyarrow.fs
import pytest
from harness import ROOT, command, environment, lines, marl_says, run, trainer_for

import marl
from marl.cluster import startup
from marl.config.experiment import load_experiment
from marl.devices.inventory import Inventory, Node, named_gpus
from marl.errors import ConfigError
from marl.runs import trackers
from marl.runs.folder import RunFolder

SHORT = ["cue-matching", "algorithm=ppo", "seed=0", "stop.env_steps=300", "train_batch_size_per_learner=100"]
SHORT += ["min_sample_timesteps_per_iteration=0", "num_envs_per_env_runner=4", "num_epochs=1"]
CONTAINER = """
import os, shutil, marl, numba, ray
from unittest import mock
from marl.cluster import startup
from marl.cluster.shipping import Folders

print(os.access(numba.config.CACHE_DIR, os.W_OK))
with mock.patch("shutil.disk_usage", lambda _, real=shutil.disk_usage: real("/")._replace(free=2**26)):
    startup.connect(None, 0, Folders(".", []))
print(ray.get(ray.remote(lambda: "answered").remote()))
"""


@pytest.mark.slow
def test_ray_and_numba_start_with_no_home_a_long_tmpdir_and_little_shared_memory(tmp_path):
    (temporary := tmp_path / ("job" * 20)).mkdir()
    variables = {"HOME": "/dev/null/home", "XDG_CACHE_HOME": "", "TMPDIR": str(temporary)}
    done = run(sys.executable, "-c", CONTAINER, **variables)
    assert done.stdout.split() == ["True", "answered"] and "--shm-size" in done.stderr
    assert not list(temporary.glob("marl-numba-*"))


def test_a_ray_tmpdir_that_is_too_long_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", "/scratch" * 6)
    assert "RAY_TMPDIR" in marl_says("train", *SHORT, "num_env_runners=1", "--out", "run", status=2)


CLUSTER = """
import sys
from ray.cluster_utils import Cluster
from marl.cluster.compat import loopback_only

with loopback_only():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 7, "include_dashboard": False})
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
OUTSIDER = """
import functools, sys
from ray._private import services
from marl.cli import app

services.find_node_ids = list  # as on a login node, where no Ray runs
find = services.get_node_to_connect_for_driver
services.get_node_to_connect_for_driver = functools.partial(find, timeout_seconds=0.1)
app(["plan", "cue-matching", "num_env_runners=1", f"address={sys.argv[1]}"])
"""


@pytest.mark.slow
def test_a_submitted_job_joins_its_cluster_and_a_client_without_the_token_is_told_so(tmp_path):
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "HOME": str(tmp_path)}
    known = quiet | {"RAY_AUTH_TOKEN": "made-up-for-this-test"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment(**known)}
    Path("project").mkdir()
    Path("project/scene.py").touch()
    runtime_env = {
        "working_dir": str(tmp_path / "project"),
        "env_vars": {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"},
    }
    with subprocess.Popen([sys.executable, "-c", CLUSTER], cwd="/", **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        refused = command("plan", *SHORT, "num_env_runners=1", f"address={address}", status=2, **quiet)
        assert "ray get-auth-token" in refused.stderr and "found no Ray cluster" not in refused.stderr
        outside = run(sys.executable, "-c", OUTSIDER, address, status=2, **known)
        assert "not one of its nodes" in outside.stderr and "ray start --address" in outside.stderr
        # The variables that Ray's job supervisor gives an entrypoint.
        job = {
            "RAY_ADDRESS": address,
            "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": runtime_env}),
        }
        done = command("train", *SHORT, "num_env_runners=1", "--out", "run", **known, **job)
    assert "on 7 CPUs" in done.stdout and lines("run/metrics.jsonl")[-1]["env_steps"] == 300


def test_the_trainer_stays_on_a_head_without_gpus_and_only_live_nodes_count(monkeypatch, caplog):
    def plan(nodes, *overrides):
        monkeypatch.setattr(startup, "take_cluster_stock", lambda _: Inventory(nodes, "in the Ray cluster"))
        return startup.plan_on_cluster(load_experiment(SHORT[0], ["num_env_runners=1", *overrides]).settings)

    head, worker = Node(2), Node(8, tuple(named_gpus(["0"])))
    with pytest.raises(ConfigError, match=r"where it was launched, which has 0 GPUs\. Set num_learners"):
        plan((head, worker), "num_gpus_per_learner=1")
    assert plan((head, worker), "num_gpus_per_learner=1", "num_learners=1").find("learner", 0).node == 1
    with pytest.raises(ConfigError, match="where it was launched"):
        plan((head, worker), "num_env_runners=0", "num_learners=1", "num_gpus_per_env_runner=auto")
    # KubeRay's heads often offer no CPUs. The trainer runs there all the same, and takes none of a worker's.
    assert [each.node for each in plan((Node(0), Node(1))).processes] == [0, 1]
    with pytest.raises(ConfigError, match="autoscales"):
        plan((head,), "num_gpus_per_env_runner=1")
    plan((head,), "num_gpus_per_env_runner=auto")
    assert "no GPU, so the runners use the CPU" in caplog.text


def test_a_job_that_resumes_runs_its_own_code_and_not_the_copy_of_an_earlier_job(monkeypatch, tmp_path):
    from marl.experiments.resuming import Resumption

    first, second = (tmp_path / "working_dir_files" / f"_ray_pkg_{name}" for name in ("1a", "2b"))
    for copy in (first, second):
        (copy / "lib").mkdir(parents=True)
    monkeypatch.chdir(first)
    RunFolder.create(load_experiment(SHORT[0], ["import_folders=[lib]"]).to_json(), tmp_path / "run").close()
    for here, expected in ((second, second), (tmp_path, first)):
        monkeypatch.chdir(here)
        with closing(RunFolder.open(tmp_path / "run")) as folder:
            folders = Resumption.of(folder, [], local=False).experiment.run.import_folders
        assert Path.cwd() == expected and folders == [str(expected / "lib"), str(expected)]


@pytest.mark.parametrize("fails", ["", "ray start --head", "ray start --address"])
def test_the_slurm_script_gives_every_node_a_token_and_never_waits_for_ever(fails, tmp_path):
    """With stand-ins for Slurm's and Ray's commands, which log their calls."""
    (script,) = re.findall(r"(?s)```bash\n(#!/bin/bash.*?)```", (ROOT / "docs/clusters.md").read_text())
    programs = {
        "scontrol": "echo first; echo second",
        "sleep": "exec /bin/sleep 0.002",
        "srun": f'case "$*" in *"{fails or "never"}"*) exit 1;; *--head*) touch head;; *) touch rest;; esac',
        "ray": '[ -e head ] && [ -n "$RAY_AUTH_TOKEN" ] || exit 1; [ -e rest ] && n=8 || n=2; echo /$n.0 GPU',
        "marl": 'echo "$*" > called',
    }
    Path("bin").mkdir()
    for name, body in programs.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    done = run("bash", "-c", script, status=int(bool(fails)), PATH=f"{tmp_path}/bin:/usr/bin:/bin")
    if fails:
        assert "did not start" in done.stderr and not Path("called").exists()
    else:
        assert Path("called").read_text().startswith("train scene.yaml address=first:6379")


@pytest.mark.parametrize(
    "words",
    [
        ["train", *SHORT, "--out"],
        ["sweep", *SHORT, "--out"],
        ["export", "active-pose-crowd", "--out"],
        ["export", "active-pose-crowd", "--engine", "unity", "--out"],
        ["record", "cue-matching", "--script", "random", "--out"],
        ["report", ".", "--out"],
        ["report"],
        ["eval", "active-pose-crowd", "--video"],
        ["eval"],
    ],
    ids=lambda words: words[0],
)
def test_a_url_is_refused_and_makes_no_folder(words):
    assert "s3://bucket/run is a URL" in marl_says(*words, "s3://bucket/run", status=2)
    assert not os.listdir()


def test_a_url_is_refused_as_a_runs_output():
    assert "s3://bucket/steps is a URL" in marl_says(
        "train", "cue-matching", "output=s3://bucket/steps", status=2
    )
    assert not Path("s3:").exists()


def test_a_checkpoint_opens_from_tunes_storage_and_from_a_file_url(tmp_path):
    from ray.tune import Checkpoint

    with trainer_for("vdn") as trainer:
        trainer.save_to_path("bucket/my trial")
    storage = pyarrow.fs.SubTreeFileSystem(str(tmp_path / "bucket"), pyarrow.fs.LocalFileSystem())
    for source in (Checkpoint("my trial", storage), (tmp_path / "bucket/my trial").as_uri()):
        assert marl.load_policy(source).acting == "greedy"


def test_a_refused_run_closes_its_files_before_it_deletes_them(monkeypatch, tmp_path):
    folder, held = RunFolder.create({}, Path("run")), []

    def unlink(path, real=Path.unlink):  # NFS would keep an open file, under another name
        held.extend(each for each in Path("/proc/self/fd").iterdir() if each.resolve() == path.resolve())
        real(path)

    monkeypatch.setattr(Path, "unlink", unlink)
    folder.discard()
    assert not held and not Path("run").exists()


def test_launches_take_turns_at_an_ini_on_a_file_system_without_locks(monkeypatch, tmp_path):
    from marl.simulators.ini import port_in

    def flock(file, operation, real=fcntl.flock):
        if getattr(file, "name", "").endswith("unrealcv.ini.lock"):
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(file, operation)

    def launch(port):
        with port_in(ini, port):
            threading.Event().wait(0.05)
            seen[port] = f"Port={port}" in ini.read_text()

    ini, seen = tmp_path / "unrealcv.ini", {}
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for thread in (threads := [threading.Thread(target=launch, args=[port]) for port in (9001, 9002, 9003)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {9001: True, 9002: True, 9003: True} and not ini.exists()


@pytest.fixture
def mlflow(monkeypatch):
    service = mock.MagicMock(__spec__=ModuleSpec("mlflow", None))
    service.MlflowClient().create_run().info.run_id = "abc"
    monkeypatch.setitem(sys.modules, "mlflow", service)
    return service


def test_an_mlflow_server_that_hangs_does_not_hold_up_training(mlflow, monkeypatch):
    monkeypatch.setattr(trackers, "CLOSING_WAIT_S", 0.1)
    monkeypatch.setattr(trackers, "MOST_WAITING", 1)
    is_up = threading.Event()
    mlflow.MlflowClient().log_batch.side_effect = lambda _, metrics=None, **__: metrics and is_up.wait(60)
    try:
        said = marl_says("train", *SHORT, "loggers.mlflow=true", "--out", "run")
        assert "Done" in said and lines("run/metrics.jsonl")[-1]["seconds"] < 60
    finally:
        is_up.set()
    *missed, last = (each["message"] for each in lines("run/events.jsonl"))
    assert "missed an iteration" in missed[0] and "has not caught up" in last


def test_mlflow_gets_no_env_vars_and_its_run_is_live_again_after_a_resume(mlflow):
    marl_says("train", *SHORT, "loggers.mlflow=true", "env_vars.SITE=basement", "--out", "run")
    known = mlflow.MlflowClient().get_run().data
    known.tags, known.params = {}, dict(call.args for call in mlflow.entities.Param.call_args_list)
    marl_says("resume", "run", "stop.env_steps=400")
    assert [call.args[1] for call in mlflow.MlflowClient().set_tag.call_args_list] == ["resumed.stop"]
    mlflow.MlflowClient().update_run.assert_called_once_with("abc", status="RUNNING")
    assert "cue-matching" in repr(mlflow.mock_calls) and "basement" not in repr(mlflow.mock_calls)


def test_a_resume_that_mlflow_refuses_says_how_to_go_on(mlflow):
    marl_says("train", *SHORT, "loggers.mlflow=true", "--out", "run")
    mlflow.MlflowClient().get_run.side_effect = LookupError("Run with id=abc not found")
    said = marl_says("resume", "run", "stop.env_steps=400", status=2)
    assert "loggers.mlflow=null" in said and "run/mlflow.id" in said
    marl_says("resume", "run", "stop.env_steps=400", "loggers.mlflow=null")
    assert lines("run/metrics.jsonl")[-1]["env_steps"] == 400


def test_mlflow_gets_only_names_that_it_takes(mlflow):
    keys = ["a//b", "a/b/", "a/../b", "/a", "x" * 300, "x" * 301, "time"]
    trackers.MlflowRun(Path("run"), None, {}).log(dict.fromkeys(keys, 1.0), 5)
    names = {call.args[0] for call in mlflow.entities.Metric.call_args_list}
    assert len(names) == len(keys)
    assert all(os.path.normpath(name) == name and name[0] != "/" and len(name) <= 250 for name in names)
