import json
import re
import runpy
import sys
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from harness import ROOT, command, lines, marl_says, processes_marked, run, survivors

from marl.config.experiment import load_experiment
from marl.runs.checkpoint import Checkpoint


def returns(example, *arguments):
    mark = str(uuid.uuid4())
    shown = run(sys.executable, ROOT / "examples" / example, *arguments, MARK=mark).stdout
    assert not survivors(processes_marked(mark))
    return list(map(float, re.findall(r"return (\S+) of 10", shown)))


@pytest.mark.slow
def test_the_tune_script():
    trials = returns("tune_grid.py", "--simulated-gpus", 1)
    assert len(trials) == 2 and min(trials) > 8  # random play earns 2.5
    runs = [each.parent for each in Path("runs").glob("*/*/run.json")]  # each trial is a run folder
    assert len(runs) == 2 and all(lines(run / "metrics.jsonl")[-1]["episode_return"] > 8 for run in runs)
    marl_says("resume", runs[0], "env=cue-matching", "stop.env_steps=6000", "--local")
    assert lines(runs[0] / "metrics.jsonl")[-1]["env_steps"] >= 6000 and "covering 2 runs" in marl_says(
        "report", "runs"
    )


@pytest.mark.slow
def test_the_own_env_script():
    curve = returns("own_env.py")
    assert curve[0] < 3 and curve[-1] > 6  # the first iteration is random play


@pytest.mark.slow
def test_vizdoom_and_a_pretrained_resnet_on_two_runners():
    mark = str(uuid.uuid4())
    brief = ["stop.env_steps=200", "min_sample_timesteps_per_iteration=0", "num_envs_per_env_runner=2"]
    command("train", ROOT / "examples/doom.yaml", *brief, "--out", "run", MARK=mark)
    _, *runners = json.loads(Path("run/placement.json").read_text())["processes"]
    assert [[model["class"] for model in each["models"]] for each in runners] == [
        ["ResNetForImageClassification"]
    ] * 2
    row = lines("run/metrics.jsonl")[-1]
    assert row["episodes"] and not row["events"] and row["time_split"]["perception"] > 0
    weights = Checkpoint("run").read("policy")["default_policy"]
    assert (
        weights["actor.network.encoder.normalizer.variance"] > 1e-8
    ).mean() > 0.9  # the game moves its features
    assert not survivors(processes_marked(mark))


@pytest.mark.slow
def test_the_drones_expert_beats_holding_still_and_a_seed_repeats():
    example = runpy.run_path(ROOT / "examples/drones.py")

    def episode(env, player):
        (observations, infos), rewards = env.reset(seed=3), []
        while env.agents:
            observations, reward, _, _, infos = env.step(player(observations, infos))
            rewards += reward.values()
        return sum(rewards) / 2, observations["drone_0"]["camera"].tobytes()

    with closing(example["Drones"]()) as env:
        first, again = episode(env, example["expert"]), episode(env, example["expert"])
        still = episode(env, lambda observations, _: dict.fromkeys(observations, 1))
    assert first == again and first[0] > 15 and still[0] < 5


def test_the_drones_file_is_accepted():
    assert load_experiment(str(ROOT / "examples/drones.yaml")).settings.perception.size == [56, 56]
