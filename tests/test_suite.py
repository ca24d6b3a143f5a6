"""benchmarks/suite.py and ablations.py, on a toy env."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, lines

from marl.config import files
from marl.config.experiment import load_experiment

TOY = """
import os, signal
from marl.envs.games import CueMatching

class Toy(CueMatching):
    '''With one cue, each of the 3 agents earns 10. Its first run is interrupted.'''
    count = 0

    def step(self, actions):
        self.count += 1
        if self.count == 1500 and not os.path.exists("interrupted"):
            open("interrupted", "w").close()
            signal.raise_signal(signal.SIGINT)
        return super().step(actions)
"""


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("suite")


def table():
    _, _, *rows = (line for line in Path("out/results.md").read_text().splitlines() if line.startswith("|"))
    return {
        cells[1]: cells[2:] for cells in ([cell.strip() for cell in row.split("|")[1:-1]] for row in rows)
    }


def test_the_suite_resumes_keeps_what_is_finished_and_counts_no_run_of_other_settings(suite, monkeypatch):
    monkeypatch.setitem(suite.SCORING, "toy", suite.Scoring(suite.SUMMED, 2))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    Path("toy.py").write_text(TOY)
    Path("toy.yaml").write_text(
        "{algorithm: ppo, env: 'toy:Toy', env_config: {cues: 1}, num_epochs: 1, stop: {env_steps: 2048}}"
    )
    words, run = ["toy.yaml", "--seeds", "1", "--out", "out"], Path("out/toy/default/seed-1")
    assert suite.main(words) == 1 and table()["default"][3] == "none finished"

    # The variant fails at once, for want of cores.
    assert suite.main([*words, "--jobs", "2", "--variant", "huge", "num_env_runners=1000"]) == 1
    (resumed,) = (event for event in lines(run / "events.jsonl") if event["kind"] == "resumed")
    assert resumed["env_steps"] > 0
    costs = [each["cpu_s"] for each in json.loads(run.with_suffix(".cost.json").read_text())]
    assert len(costs) == 2 and min(costs) > 0.5
    row = ["2,048", "summed return", "1", "30", "30", "30", f"{sum(costs) / 60:.1f}"]
    assert table()["default"][:7] == row and table()["huge"][3] == "none finished"
    assert Path("out/toy.png").read_bytes().startswith(b"\x89PNG")

    assert suite.main([*words, "--no-train", "--set", "lr=0.5"]) == 0
    assert table()["default"][3] == "none finished" and "Changed lr" in Path("out/results.md").read_text()

    log = run.with_suffix(".log").read_text()
    assert suite.main(words) == 0 and table()["default"][:7] == row
    assert run.with_suffix(".log").read_text() == log


def test_a_task_tunes_nothing_and_its_paper_variant_keeps_its_env(suite):
    allowed = {"algorithm", "env", "env_config", "stop", "num_envs_per_env_runner"}
    keys = {key for path in suite.TASKS.values() for key in files.read(path).values}
    assert keys == allowed | {"recurrent", "resize_images", "communication"}
    qmix, vdn = str(suite.TASKS["relay-qmix"]), str(suite.TASKS["spread-vdn"])
    (run,) = suite.row_of(qmix, "paper", [], [1], Path("out"), as_published=True).runs
    settings = run.experiment.settings
    assert (settings.opt_type, settings.env_config) == ("rmsprop", {"relay": True})
    assert suite.row_of(vdn, "paper", [], [1], Path("out"), as_published=True) is None


@pytest.fixture
def ablations(suite):
    return importlib.import_module("ablations")


def test_each_ablation_changes_one_default(ablations):
    for algorithm, overrides in ablations.ABLATIONS.items():
        Path("task.yaml").write_text(f"{{algorithm: {algorithm}, env: cue-matching}}")
        default = load_experiment("task.yaml", []).to_json()
        for override in overrides:
            changed = load_experiment("task.yaml", [override]).to_json()
            assert [key for key in default if default[key] != changed[key]] == [override.split("=")[0]]


def test_an_ablations_figure_is_the_area_under_its_curves(ablations):
    curves = [np.array([[100, 200, 500], scores]) for scores in ([0, 2, 4], [2, 4, 6])]
    # The areas are (100 * 1 + 300 * 3) / 400 = 2.5, and 4.5. The rows' own means would be 2 and 4.
    assert ablations.mean_while_training(curves) == "3.5 ± 1"


def test_an_ablation_trains_beside_the_default_and_a_seed_counts_once(ablations):
    Path("cues.yaml").write_text(
        "{algorithm: ppo, env: cue-matching, env_config: {cues: 1}, num_epochs: 1, stop: {env_steps: 512},"
        " train_batch_size_per_learner: 128, final_evaluation_episodes: 2}"
    )
    words = ["cues.yaml", "--only", "layer_norm=false", "--seeds", "1", "2", "1", "--out", "out"]
    assert ablations.main(words) == 0
    assert [row[2] for row in table().values()] == ["1, 2", "1, 2"]
    cells = Path("out/ablations.md").read_text().splitlines()[2:]
    assert cells == ["| `default` | 10 ± 0 |", "| `layer_norm=false` | 10 ± 0 |"]
