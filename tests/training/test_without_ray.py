"""The trainer and the command line, in a process that cannot import Ray."""

import json
import sys
from pathlib import Path

from harness import lines, run

BLOCKED = "import sys; sys.modules['ray'] = None\n"
TRAINER = """
from pathlib import Path

import numpy as np

from marl.algorithms.parts import BUILT_IN
from marl.training.deployment import Recipe
from marl.training.trainer import Trainer

recipe = Recipe("qmix", BUILT_IN["qmix"])
values = {"env": "cue-matching", "seed": 0, "num_envs_per_env_runner": 8, "epsilon": [[0, 1], [2000, 0.05]]}


def trainer_at(steps, start=None):
    trainer = Trainer(recipe, recipe.parts.settings.check(values), Path())
    if start:
        trainer.restore_from_path(start)
    while trainer.env_steps < steps:
        result = trainer.train()
    return trainer, result


first, _ = trainer_at(2000)
state, saved = first.get_state(), first.save_to_path("saved")
first.stop()
second, result = trainer_at(4000, saved)
assert result["training_iteration"] == 4, result
assert (score := second.evaluate()["env_runners"]["episode_return_mean"]) > 9, score  # random play earns 2.5
second.restore_from_path(saved)
np.testing.assert_equal(second.get_state(), state)
second.stop()
"""
COMMANDS = """
from marl.cli import app

for words in sys.argv[1:]:
    assert not app(words.split(), standalone_mode=False), words
"""


def test_a_trainer_trains_saves_resumes_and_evaluates():
    run(sys.executable, "-c", BLOCKED + TRAINER)


def test_the_commands_check_train_resume_and_score_a_run():
    Path("cues.yaml").write_text("{algorithm: ppo, env: cue-matching, seed: 0, num_envs_per_env_runner: 4}")
    commands = [
        "check cues.yaml",
        "train cues.yaml num_env_runners=2 stop.env_steps=2000 --local --out run",
        "resume run stop.env_steps=6000",
        "eval run --json",
    ]
    output = run(sys.executable, "-c", BLOCKED + COMMANDS, *commands).stdout
    scores = json.loads(output[output.index("\n{") :])
    assert scores["episode_return"] > 9 > 4 > scores["baselines"]["random"]["episode_return"]
    assert lines("run/metrics.jsonl")[-1]["env_steps"] >= 6000
    assert [event["kind"] for event in lines("run/events.jsonl")] == ["resumed"]
