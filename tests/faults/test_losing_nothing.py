"""A closed terminal, a small disk, lost checkpoints and a newer format cost no work, and nothing leaks."""

import errno
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import uuid
import zipfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from harness import (
    MARL,
    built,
    config_for,
    environment,
    lines,
    marl_here,
    marl_says,
    run,
    survivors,
    until,
)

from marl.config.experiment import load_experiment
from marl.errors import ConfigError
from marl.experiments.sweeps.early_stopping import scheduler_of
from marl.experiments.sweeps.folder import SweepFolder
from marl.runs import checkpoint
from marl.runs.checkpoint import Checkpoint
from marl.runs.folder import RunFolder

TRAIN = ["train", "cue-matching", "--out", "run", "checkpoint_every_s=0.001"]
ENDLESS = [*TRAIN[:-1], "stop.env_steps=null", "num_cpus_per_env_runner=0.5"]


def has_trained():
    return Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").read_text().endswith("\n")


def test_a_closed_terminal_leaves_a_checkpoint_even_of_a_remote_learner():
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": environment()}
    with subprocess.Popen(["setsid", "--ctty", *MARL, *ENDLESS, "num_learners=1"], **streams) as trainer:
        os.close(theirs)
        os.set_blocking(ours, False)
        until(has_trained)
        os.close(ours)
        os.killpg(trainer.pid, signal.SIGHUP)  # as the shell does
        assert trainer.wait(60) == 130
    assert lines("run/events.jsonl")[-1]["kind"] == "interrupted"
    assert (
        Checkpoint("run", "training").manifest["run"]["env_steps"]
        >= lines("run/metrics.jsonl")[-1]["env_steps"]
    )


SECOND_HANG_UP = """
import signal, sys, typer
from marl.cli.exits import exit_status

try:
    with exit_status():
        handler = signal.getsignal(signal.SIGHUP)
        sys.setprofile(lambda frame, event, _: event == "c_return" and signal.raise_signal(signal.SIGHUP))
        handler(signal.SIGHUP, None)
except typer.Exit as end:
    sys.exit(end.exit_code)
"""


def test_a_second_hang_up_inside_the_handler_of_the_first_does_not_block_it():
    assert subprocess.run([sys.executable, "-c", SECOND_HANG_UP], timeout=60).returncode == 130


def test_rays_own_processes_end_with_a_killed_trainer_and_its_first_token_is_not_announced(tmp_path):
    variables = environment(HOME=str(tmp_path), MARK=str(uuid.uuid4()))
    words = [*MARL, *ENDLESS, "num_env_runners=1"]
    with (
        open("output", "w") as log,
        subprocess.Popen(words, env=variables, stdout=log, stderr=log) as trainer,
    ):
        until(has_trained)
        ours = psutil.Process(trainer.pid).children(recursive=True)
        assert any("Agent" in " ".join(each.cmdline()) for each in ours)
        trainer.kill()
    assert not survivors([each.pid for each in ours], patience_s=10)
    assert Path(".ray/auth_token").exists() and "token" not in Path("output").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("runners", [0, 1])
def test_a_run_on_one_machine_tries_no_outside_address(runners):
    if not shutil.which("strace") or subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        pytest.skip("needs strace, and the right to make a network namespace")
    # The namespace has loopback alone, so no attempt can leave the machine.
    request = "struct.pack('16sH14x', b'lo', 0x41)"  # up and running
    up = f"import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, {request})"
    traced = 'strace -f -qq --seccomp-bpf -e trace=connect,sendto,sendmsg -o calls "$@"'
    settings = ["stop.env_steps=1000", f"num_env_runners={runners}"]
    run("unshare", "--net", "sh", "-c", f'"$1" -c "{up}" && {traced}', "sh", *MARL, *TRAIN, *settings)
    calls = [line for line in Path("calls").read_text().splitlines() if "sa_family=AF_INET" in line]
    assert has_trained() and (calls or not runners)
    assert not [line for line in calls if "127.0.0.1" not in line and '"::1"' not in line]


def used():
    return sum(each.stat().st_size for each in Path("run/checkpoints").rglob("*") if each.is_file())


@pytest.fixture
def disk(monkeypatch):
    """Sets the room for checkpoints. A quota does not show in the free space."""

    def limit(room, is_quota=False):
        write = checkpoint.write_tensors

        def write_within_room(file, arrays):
            checksum = write(file, arrays)
            if used() > room:
                raise OSError(errno.EDQUOT if is_quota else errno.ENOSPC, "No room")
            return checksum

        monkeypatch.setattr(checkpoint, "write_tensors", write_within_room)
        if not is_quota:
            monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=room - used()))

    return limit


def test_old_checkpoints_make_room_for_the_next(disk):
    disk(2_800_000)
    marl_here(*TRAIN, "stop.env_steps=5000", "replay_capacity=3000", "keep_checkpoints=9")
    saved = Checkpoint("run", "training")
    assert saved.manifest["run"]["env_steps"] == 5120 and "lacks_replay" not in saved.manifest
    assert 2 <= len(list(Path("run/checkpoints").iterdir())) < 5 and Path("run/best").exists()


@pytest.mark.parametrize("is_quota", [False, True])
def test_where_the_replay_does_not_fit_the_rest_is_saved_and_resumes(disk, is_quota):
    disk(2_500_000, is_quota)
    marl_here(*TRAIN, "stop.env_steps=5000", "env_config.agents=12", "keep_checkpoints=1")
    assert Checkpoint("run").manifest["run"]["env_steps"] == 5120
    assert {each["kind"] for each in lines("run/events.jsonl")} == {"checkpoint_without_replay"}
    assert "without its replay" in marl_says("resume", "run", "stop.env_steps=6000")
    assert lines("run/metrics.jsonl")[-1]["env_steps"] == 6144


def test_scores_outlive_a_resume_and_a_run_without_its_checkpoints_is_not_begun_again():
    marl_here(*TRAIN, "stop.env_steps=1000", "final_evaluation_episodes=2")
    scores = Path("run/evaluation.json").read_text()
    marl_here("resume", "run", "stop.env_steps=2000")
    assert [file.read_text() for file in Path("run/logs").glob("evaluation-*.json")] == [scores]
    shutil.rmtree("run/checkpoints")
    assert "are gone, so it cannot go on" in marl_says("resume", "run", status=2)
    assert len(lines("run/metrics.jsonl")) == 2 and Path("run/evaluation.json").exists()


def test_a_trials_folder_of_a_newer_format_is_left_as_it_is():
    Path("run.json").write_text('{"format": 99}')
    with pytest.raises(ConfigError, match="format 99"):
        RunFolder.adopt(Path(), {}, ".")
    assert json.loads(Path("run.json").read_text()) == {"format": 99}


def test_asha_remembers_its_rungs_and_ranks_no_trial_twice():
    rules = {"grid": {"lr": [0.1, 0.2, 0.3, 0.4]}, "early_stopping": True, "grace_env_steps": 1000}
    folder = SweepFolder(Path("sweep"), load_experiment("cue-matching", [{"sweep": rules}]))
    for trial, score in zip(folder.trials, [9, 8, 7], strict=False):
        (folder.path / trial.name).mkdir(parents=True)
        (folder.path / trial.name / "metrics.jsonl").write_text(
            json.dumps({"env_steps": 1024, "episode_return": score})
        )
    scheduler = scheduler_of(folder)

    def decision(trial, steps):
        running = SimpleNamespace(trial_id="new", config={"trial": folder.trials[trial].name})
        result = {"env_steps": steps, "race_score": 5}
        scheduler.on_trial_add(None, running)
        decided = scheduler.on_trial_result(None, running, result)
        scheduler.on_trial_complete(None, running, result)
        return decided

    assert decision(3, 1024) == "STOP" and decision(0, 2048) == "CONTINUE"
    assert sorted(scheduler._brackets[0]._rungs[-1][1].values()) == [5, 7, 8, 9]


def test_a_random_opponent_goes_on_where_it_was():
    config = config_for("ppo", groups={"own": ["agent_0"], "other": ["agent_1", "agent_2"]})
    config.update_from_dict({"fixed_groups": {"other": "random"}})

    def generator(algorithm):
        return algorithm.env_runner_group.local_env_runner._sampler(False)._actor.rng.bit_generator.state

    with built(config) as first, built(config) as second:
        first.train()
        assert generator(first) != generator(second)
        second.restore_from_path(first.save_to_path("saved"))
        assert generator(first) == generator(second)


@pytest.mark.parametrize("file", ["policy.onnx", "policy.pt2"])
def test_an_exported_policy_holds_no_path(file):
    marl_here("export", Path(__file__).parents[1] / "stored/f84c83e/recurrent", "--out", file)
    content = Path(file).read_bytes()
    if zipfile.is_zipfile(file):
        with closing(zipfile.ZipFile(file)) as archive:
            content = b"".join(name.encode() + archive.read(name) for name in archive.namelist())
    for path in (sys.prefix, os.getcwd(), ".py"):
        assert path.encode() not in content


def test_replays_that_cannot_fit_are_refused_together_and_before_training(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**30))
    assert "replay_memory_mb=256" in marl_says("plan", "cue-matching", "replay_capacity=1e9", status=2)
    assert "`marl check` tells" in marl_says("plan", "cue-matching")
    apart = "groups={a: [agent_0], b: [agent_1], c: [agent_2]}"
    for words in (TRAIN, ["check", "cue-matching"]):
        said = marl_says(*words, apart, "replay_capacity=1e7", "replay_memory_mb=400", status=2)
        assert "(3 groups and learners)" in said and "replay_memory_mb=85" in said
    assert not Path("run").exists()


def test_a_refused_run_is_taken_back_with_its_links():
    folder = RunFolder.create({}, Path("run"))
    folder.add_checkpoint(0, Path.mkdir, keep=1)
    assert Path("run/best").is_symlink()
    folder.discard()
    assert not Path("run").exists()
