import os
import re
import subprocess
import time

import pytest

from marl.config.algorithm_settings import PPOSettings
from marl.config.experiment import load_experiment
from marl.experiments.bottleneck import explain
from marl.sampling.timing import PARTS, RolloutClock, TimeSplit


@pytest.mark.parametrize(
    ("part", "settings", "facts", "advice"),
    [
        ("simulator", {}, {"cpu": 0.1}, "env_stepping=threads num_envs_per_env_runner=4"),
        (
            "simulator",
            {"num_envs_per_env_runner": 4},
            {"cpu": 0.1, "batched": True},
            "try num_envs_per_env_runner=8",
        ),
        ("simulator", {}, {}, "num_env_runners=2."),
        ("simulator", {}, {"cpu": 3, "cpu_wait": 14}, "num_env_runners=2. The cores were crowded"),
        (
            "simulator",
            {"env_stepping": "threads", "num_envs_per_env_runner": 4},
            {"cpu": 1},
            "sampling=async",
        ),
        ("simulator", {"num_env_runners": 4}, {}, "more cores"),
        ("perception", {}, {"gpus": 1}, "num_gpus_per_env_runner=auto"),
        ("perception", {}, {}, "env_stepping=threads"),
        ("perception", {"env_stepping": "threads"}, {"gpus": 1, "device": "cuda:0"}, "half=True"),
        ("policy", {}, {}, "num_envs_per_env_runner=4"),
        ("transfer", {}, {}, "num_envs_per_env_runner=4"),
        ("learner", {}, {}, "num_env_runners=1 max_weights_lag=1"),
        ("learner", {"num_env_runners": 1, "max_weights_lag": 1}, {"gpus": 1}, "num_gpus_per_learner"),
        ("idle", {"evaluation_interval": 1}, {}, "evaluation_interval=4"),
        ("idle", {"env_stepping": "threads"}, {}, "rollout_fragment_length=4096"),
    ],
)
def test_the_advice_fits_the_run_and_can_be_typed(part, settings, facts, advice):
    facts = {"cpu": 20, "cpu_wait": 0, "gpus": 0, "device": "cpu", "batched": False} | facts
    placement = {
        "available": {"cpus": 4, "gpus": facts["gpus"]},
        "simulated_gpus": False,
        "processes": [{"batched": facts["batched"], "models": [{"device": facts["device"]}]}],
    }
    text = explain(
        dict.fromkeys(PARTS, 1) | {part: 15, "cpu": facts["cpu"], "cpu_wait": facts["cpu_wait"]},
        PPOSettings(**settings),
        placement,
    )
    assert f"{part} 75%" in text and part in text.splitlines()[1].split(".")[0] and advice in text
    assert load_experiment("cue-matching", re.findall(r"[\w.]+=(?:[a-z]+|\d+(?:\.\d+)?)\b", text))


@pytest.mark.parametrize(
    ("side_by_side", "wall_s", "learning_s", "expected"),
    [
        (2, 4.5, 0, (3, 0.5, 0)),
        (2, 4.5, 3, (3, 0.5, 0)),
        (2, 7.5, 7, (3, 0.5, 3)),
        (3, 9, 0, (2, 0, 0)),
        (0, 9, 2, (6, 1, 2)),
    ],
)
def test_a_round_is_split_as_the_average_runner_spent_it(side_by_side, wall_s, learning_s, expected):
    split, nothing = TimeSplit(), dict.fromkeys(PARTS[:4], 0)
    split.add_round(
        [nothing | {"simulator": 2}, nothing | {"simulator": 4}], side_by_side, wall_s, learning_s
    )
    assert tuple(split.seconds()[part] for part in ("simulator", "transfer", "learner")) == expected


def test_time_in_the_queue_for_a_core_is_not_taken_for_waiting():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
    try:
        clock, start = RolloutClock([]), time.perf_counter()
        while time.perf_counter() < start + 0.5:
            pass
        spent = clock.totals()
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert spent["cpu_wait"] > 0.25 and spent["cpu"] + spent["cpu_wait"] > 0.4
