"""`marl train` is killed, resumed, damaged and starved of disk."""

import errno
import json
import os
import signal
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import MARL, built, command, config_for, environment, lines, processes_marked, survivors, until

import marl
from marl.cli.progress import Progress
from marl.config.experiment import load_experiment
from marl.errors import ConfigError, MarlError
from marl.experiments import training
from marl.experiments.resuming import Resumption
from marl.files import LineFile
from marl.processes.signals import uninterrupted
from marl.runs import checkpoint
from marl.runs.checkpoint import Checkpoint
from marl.runs.folder import RunFolder

SMALL = ["final_evaluation_episodes=0", "checkpoint_every_s=0.001"]


@contextmanager
def started(*arguments, **variables):
    words = [*MARL, *map(str, arguments)]
    with subprocess.Popen(words, env=environment(**variables), start_new_session=True) as trainer:
        try:
            yield trainer
        finally:
            trainer.kill()


def steps():
    text = Path("run/metrics.jsonl").read_text() if Path("run/metrics.jsonl").exists() else ""
    return [json.loads(line)["env_steps"] for line in text.split("\n")[:-1]]


def train(*overrides):
    experiment = load_experiment("cue-matching", [*SMALL, *overrides])
    training.train(experiment, RunFolder.create(experiment.to_json(), Path("run")), Progress())


def resume(*overrides):
    folder = RunFolder.open(Path("run"))
    resumption = Resumption.of(folder, overrides, local=False)
    training.train(resumption.experiment, folder, Progress(), resumption)


@pytest.mark.slow
def test_a_killed_run_leaves_nothing_and_resumes_elsewhere_on_other_resources(tmp_path, monkeypatch):
    settings = {"algorithm": "qmix", "env": "troubles:Troubled", "seed": 0, "checkpoint_every_s": 0.5}
    settings |= {"env_config": {"strays": True, "model": True}, "epsilon": [[0, 1], [3000, 0.05]]}
    settings |= {"num_env_runners": 2, "num_envs_per_env_runner": 2, "num_cpus_per_env_runner": 0.5}
    Path("mine.yaml").write_text(json.dumps(settings | {"num_gpus_per_env_runner": 0.5, "simulated_gpus": 1}))
    mark = str(uuid.uuid4())
    with started("train", "mine.yaml", "--out", "run", MARK=mark) as trainer:
        until(steps)
        assert f"pid {trainer.pid}" in command("resume", "run", status=2).stderr
        until(lambda: len(steps()) > 5)
        ours = processes_marked(mark) + [pid for row in lines("notes.jsonl") for pid in row.get("strays", [])]
        ours += [each["pid"] for each in json.loads(Path("run/placement.json").read_text())["processes"]]
    assert not survivors(ours, patience_s=30) and not processes_marked(mark)

    before = lines("run/metrics.jsonl")
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"iteration": 99, "env_st')
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with started("resume", "../run", "num_env_runners=0", "num_gpus_per_env_runner=0") as trainer:
        monkeypatch.chdir(tmp_path)
        until(lambda: "resumed" in Path("run/events.jsonl").read_text() and len(steps()) > len(before) + 1)
        torch.save({"weight": torch.eye(5)}, "new.pth")
        assert "Eyes has the new weights" in command("push", "run", "new.pth").stdout
        assert "keeps its weights" in command("push", "run", "mine.yaml", status=2).stderr
        trainer.send_signal(signal.SIGTERM)
        assert trainer.wait(60) == 130
    rows = lines("run/metrics.jsonl")
    assert [row["iteration"] for row in rows] == list(range(1, len(rows) + 1))
    for key in ("env_steps", "seconds", "weights_version"):
        assert (np.diff([row[key] for row in rows]) > 0).all()
    assert (
        min(row["episode_return"] for row in rows[len(before) - 1 :]) > before[-2]["episode_return"] - 0.5 > 7
    )
    assert [event["kind"] for event in lines("run/events.jsonl")] == [
        "resumed",
        "perception_pushed",
        "interrupted",
    ]
    assert (
        not list(Path("elsewhere").iterdir()) and "num_env_runners: 0" in Path("run/config.yaml").read_text()
    )
    assert "is not running" in command("push", "run", "new.pth", status=2).stderr
    assert "reached its `stop`" in command("resume", "run", "stop.env_steps=100").stdout


def test_q_learning_goes_on_where_it_was_and_a_resume_repeats(tmp_path):
    train("stop.env_steps=3000", "keep_checkpoints=9")
    resume("stop.env_steps=5000")
    *_, third, fourth, fifth = (row["learners"]["default_policy"] for row in lines("run/metrics.jsonl"))
    for key in ("epsilon", "replay_rows"):
        assert fourth[key] - third[key] == pytest.approx(fifth[key] - fourth[key])
    first = Checkpoint("run").read("training")["learner_group"]["learner"]["rl_module"]
    for later in sorted(Path("run/checkpoints").iterdir())[3:]:
        later.rename(tmp_path / later.name)
    resume()
    again = Checkpoint("run").read("training")["learner_group"]["learner"]["rl_module"]
    np.testing.assert_equal(again, first)
    for key, array in Checkpoint("run").read("policy")["default_policy"].items():
        np.testing.assert_equal(array, first["default_policy"][f"objective.average_{key}"])
    assert len(lines("run/logs/abandoned-metrics.jsonl")) == 2 and steps() == list(range(1024, 6000, 1024))


def test_the_best_checkpoint_outlives_pruning():
    train("stop.env_steps=6000", "keep_checkpoints=2", "epsilon=[[0, 0], [2000, 0], [2001, 1]]", "lr=0.01")
    rows = lines("run/metrics.jsonl")
    best = max(rows, key=lambda row: row["episode_return"])
    kept = [int(each.name.removeprefix("step_")) for each in sorted(Path("run/checkpoints").iterdir())]
    assert kept == [row["env_steps"] for row in (best, *rows[-2:])]
    assert Checkpoint("run/best").manifest["run"]["env_steps"] == best["env_steps"]


@pytest.mark.parametrize("file", ["training.safetensors", "policy.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("harm", ["flipped", "cut", "gone"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(file, harm, caplog):
    train("algorithm=ppo", "num_epochs=1", "stop.env_steps=2000")
    path = Path("run/checkpoints/step_000000002048", file)
    content = path.read_bytes()
    path.unlink()
    if harm != "gone":
        path.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if harm == "flipped" else b""))
    assert marl.load_policy("run")
    resume()
    assert "Falling back to step_000000001024" in caplog.text and steps() == [1024, 2048]
    assert [event["kind"] for event in lines("run/events.jsonl")] == ["checkpoint_damaged", "resumed"]
    assert not Checkpoint("run", "training").damaged and len(list(Path("run").glob("*/damaged_*"))) == 1


def test_a_resume_that_does_not_fit_changes_nothing():
    train("stop.env_steps=1000", "env_config.agents=2")
    files = {path: path.read_bytes() for path in Path("run").glob("[cem]*") if path.is_file()}
    with pytest.raises(ConfigError, match=r"(?s)another team.*'agent_2'"):
        resume("env_config.agents=3", "stop.env_steps=2000")
    assert files == {path: path.read_bytes() for path in files}
    with pytest.raises(ConfigError, match=r"has no run\.json"):
        RunFolder.open(Path("."))


def test_a_run_with_no_checkpoint_starts_again():
    RunFolder.create(load_experiment("cue-matching", [*SMALL, "stop.env_steps=1000"]).to_json(), Path("run"))
    Path("run/metrics.jsonl").write_text('{"env_steps": 1024}\n{"env_steps": 2048}\n')
    resume()
    assert steps() == [1024] and "starts again" in lines("run/events.jsonl")[0]["message"]


def test_a_full_disk_spares_the_last_good_checkpoint(monkeypatch):
    save = checkpoint.write_tensors

    def fill_up(file, arrays):
        if len(steps()) > 1 and "training" in file.name:
            Path(file).write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return save(file, arrays)

    monkeypatch.setattr(checkpoint, "write_tensors", fill_up)
    with pytest.raises(MarlError, match=r"earlier ones stand.*No space left"):
        train("stop.env_steps=3000", "keep_checkpoints=1")
    assert [each.name for each in Path("run/checkpoints").iterdir()] == ["step_000000001024"]
    assert [event["kind"] for event in lines("run/events.jsonl")] == ["checkpoint_failed"] * 2
    assert len(steps()) == 3 and not Checkpoint("run", "training").damaged


def test_lines_wait_for_room():
    Path("log").symlink_to("/dev/full")
    log = LineFile(Path("log"))
    log.append("first")
    Path("log").unlink()
    log.append("second")
    assert Path("log").read_text() == "first\nsecond\n"


def test_a_ctrl_c_waits_for_a_checkpoint_and_outlives_its_failure(request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    with pytest.raises(KeyboardInterrupt) as caught, uninterrupted():
        signal.raise_signal(signal.SIGINT)
        raise OSError("full")
    assert str(caught.value.__context__) == "full"


def test_training_goes_on_while_a_checkpoint_of_an_earlier_moment_is_written(monkeypatch):
    write, waited = checkpoint.write_tensors, []

    def slowly(file, arrays):
        if not waited:
            waited.append(until(lambda: len(steps()) > 1, patience_s=30))
        return write(file, arrays)

    monkeypatch.setattr(checkpoint, "write_tensors", slowly)
    train("algorithm=dqn", "training_intensity=1", "replay_capacity=1500", "stop.env_steps=2000")
    first, last = (Checkpoint(each).read("training") for each in sorted(Path("run/checkpoints").iterdir()))
    then, now = (
        each["learner_group"]["learner"]["replay"]["default_policy"]["obs"] for each in (first, last)
    )
    assert waited and steps()[0] < len(then) < len(now) == 1500
    with built(config_for("dqn", training_intensity=1, num_envs_per_env_runner=8)) as again:
        again.train()
        replay = again.get_state()["learner_group"]["learner"]["replay"]
    np.testing.assert_equal(first["learner_group"]["learner"]["replay"], replay)
