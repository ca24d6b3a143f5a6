import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from fakes import notes
from harness import MARL, command, environment, lines, marl_here, processes_marked, run, survivors

from marl.devices.inventory import usable_cpus

HEAVY = "[name for name in ('ray', 'torch') if name in sys.modules]"


def test_importing_marl_and_its_command_line_is_light():
    assert run(sys.executable, "-c", f"import sys, marl, marl.cli; print({HEAVY})").stdout == "[]\n"


def test_list_and_plan():
    assert "active-pose-qmix" in command("list").stdout
    plan = json.loads(
        command("plan", "active-pose", "simulated_gpus=1", "--json", CUDA_VISIBLE_DEVICES="").stdout
    )
    assert plan["envs"] == 8 and [each["gpu_share"] for each in plan["processes"]] == [0, 0.5, 0.5]
    assert "simulated" in command("plan", "active-pose", "simulated_gpus=1").stdout


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "num_workers=3 num_gpus_per_worker=0.6 simulated_gpus=2",
            r"Wanted: 1.8 GPUs.*Available: 2.*num_gpus_per_env_runner=0.5",
        ),
        (
            f"num_workers={2 * usable_cpus()}",
            rf"Wanted: {2 * usable_cpus()} CPUs.*Available: {usable_cpus()}.*num_cpus_per_env_runner=0.5",
        ),
        ("num_gpus_per_env_runner=.nan", "num_gpus_per_env_runner cannot be nan"),
        ("gamma", "not KEY=VALUE"),
        ("env_config.agnets=2", "Did you mean 'agents'"),
        ("groups.team=[ghost]", "unknown agent, 'ghost'"),
    ],
)
def test_a_refusal_exits_2_and_leaves_no_run(overrides, message):
    refused = marl_here("train", "cue-matching", *overrides.split(), "--out", "run", status=2)
    assert re.search(message, refused.stderr) and "Traceback" not in refused.stderr
    assert not Path("run").exists()


def test_a_run_from_a_file_to_a_policy_that_needs_no_ray():
    Path("project").mkdir()
    Path("project/game.py").write_text(
        "from marl.envs.games import CueMatching\n"
        "def make(file):\n"
        "    print('an env that prints')\n"
        "    __import__('logging').getLogger('mine').warning('and one that warns')\n"
        "    return CueMatching(int(open(file).read()))\n"
    )
    Path("agents.txt").write_text("2")
    Path("project/mine.yaml").write_text(
        "{algorithm: ppo, env: 'game:make', env_config: {file: agents.txt}, stop: {env_steps: 6000}, seed: 1,"
        " num_env_runners: 1, num_envs_per_env_runner: 8, checkpoint_every_s: 0.001, max_weights_lag: 1}"
    )
    mark = str(uuid.uuid4())
    # Ray would join that address if it were left to itself. Nothing listens there.
    done = command("train", "project/mine.yaml", "--out", "my run", MARK=mark, RAY_ADDRESS="127.0.0.1:1")
    assert not survivors(processes_marked(mark))
    assert re.search(r"Time: simulator \d+%.*\nThe bottleneck is .*[Tt]ry ", done.stdout)
    assert "an env that prints" in done.stdout  # the user's own output is kept, and Ray's is not
    assert "\x1b" not in done.stdout + done.stderr
    said = [line for line in done.stderr.splitlines() if "authentication token" not in line]  # once a machine
    assert said and all("and one that warns" in line for line in said)
    rows = lines("my run/metrics.jsonl")
    assert [row["env_steps"] for row in rows] == list(range(2048, 7000, 1024)) and rows[0]["seconds"] > 0
    assert rows[-1]["weights_lag"] == 1 and rows[-1]["time_split"]["simulator"] > 0
    assert len(list(Path("my run/checkpoints").iterdir())) in (3, 4) and list(
        Path("my run").glob("events.out.tfevents*")
    )
    assert [each["envs"] for each in json.loads(Path("my run/placement.json").read_text())["processes"]] == [
        0,
        8,
    ]

    assert "never overwritten" in command("train", "project/mine.yaml", "--out", "my run", status=2).stderr
    marl_here("train", "my run/config.yaml", "--out", "again", "--local")
    assert [row["episode_return"] for row in lines("again/metrics.jsonl")] == [
        row["episode_return"] for row in rows
    ]

    scores = json.loads(command("eval", "my run", "--episodes", 11, "--json").stdout)
    assert (
        scores["episodes"] == 11
        and scores["episode_return"] > 9 > 4 > scores["baselines"]["random"]["episode_return"]
    )

    act = "marl.load_policy('my run').act({'agent_0': [0, 0, 1, 0, 0], 'agent_1': [0, 1, 0, 0, 0]})"
    acted = run(sys.executable, "-c", f"import sys, marl; print({act}, {HEAVY})")
    assert acted.stdout == "{'agent_0': 2, 'agent_1': 1} ['torch']\n"


def faulty(fault, at=3):
    settings = {"algorithm": "ppo", "env": "fakes:Faulty", "env_config": {"fault": fault, "at": at}}
    Path("faulty.yaml").write_text(
        json.dumps(settings | {"num_env_runners": 1, "stop": {"env_steps": 10**7}})
    )
    return "train", "faulty.yaml", "--out", "run"


def test_a_failure_exits_1_with_one_message_and_a_checkpoint():
    failed = command(*faulty("os.kill(self.simulator.pid, 9); 1 / 0"), "max_restarts=2", status=1)
    *restarts, message = failed.stderr.partition("Env 0")[2].split("\nFailed: ")
    assert restarts[0].count("restarts.") == 2 and len(failed.stderr) < 2000
    assert re.search(r"(?s)Env 0 of runner 1 failed 3 times.*ZeroDivisionError.*signal 9.*Its log", message)
    assert "Traceback" not in failed.stderr and "fakes.py" in Path("run/logs/error.log").read_text()
    assert list(Path("run/checkpoints").glob("step_*"))
    assert [event["kind"] for event in lines("run/events.jsonl")] == ["env_restart"] * 2 + ["failed"]


def test_local_mode_gives_a_prompt_and_the_bare_exception():
    arguments = *faulty("breakpoint(); raise KeyError('mine')"), "--local"
    failed = command(*arguments, status=1, input="p self._left + 42\nc\n")
    assert "(Pdb) 42" in failed.stdout
    assert (
        "fakes.py" in failed.stderr
        and "\nKeyError: 'mine'" in failed.stderr
        and "Remote" not in failed.stderr
    )


def test_a_loss_can_be_stopped_in():
    Path("debug.py").write_text(
        "import ray\n"
        "from marl.algorithms import QMIXConfig\n"
        "config = "
        "QMIXConfig().environment('cue-matching').env_runners(num_env_runners=2).debugging(local=True)\n"
        "class Stopping(config.learner_class):\n"
        "    def compute_loss_for_module(self, *, batch, **rest):\n"
        "        breakpoint()\n"
        "        raise SystemExit(0)\n"
        "config.learners(learner_class=Stopping).build_algo().train()\n"
    )
    done = run(sys.executable, "debug.py", input="p (batch['obs'].shape[2:], ray.is_initialized())\nc\n")
    assert "(torch.Size([3, 5]), False)" in done.stdout


def test_ctrl_c_saves_closes_and_exits_130():
    mark, metrics = str(uuid.uuid4()), Path("run/metrics.jsonl")
    with subprocess.Popen(
        [*MARL, *faulty("pass")], env=environment(MARK=mark), start_new_session=True
    ) as trainer:
        while not (metrics.exists() and metrics.read_text()) and trainer.poll() is None:
            time.sleep(0.2)
        assert len(processes_marked(mark)) > 3
        os.killpg(trainer.pid, signal.SIGINT)  # as a terminal does
    assert trainer.returncode == 130 and list(Path("run/checkpoints").glob("step_*"))
    assert len(notes(".", "close")) == 1 and not survivors(processes_marked(mark))
