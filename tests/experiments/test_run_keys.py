"""`callbacks`, `best_by`, `loggers`, and what a Tune trial's folder records of its script."""

import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import lab
import pytest
from harness import built, config_for, lines, marl_says
from ray import cloudpickle

from marl.algorithms import PPO
from marl.config.run_settings import BestBy
from marl.runs.ranking import Ranking

BASE = """algorithm: ppo
env: cue-matching
seed: 0
train_batch_size_per_learner: 100
min_sample_timesteps_per_iteration: 0
"""


def train(text, *words, status=0):
    Path("mine.yaml").write_text(BASE + text)
    return marl_says("train", "mine.yaml", "stop.env_steps=400", *words, "--out", "run", status=status)


def best_steps():
    return json.loads(Path("run/best/checkpoint.json").read_text())["run"]["env_steps"]


def test_callbacks_reach_the_metrics_and_choose_the_best_also_after_a_resume():
    train("callbacks: lab:Logging\nbest_by: {metric: distance, mode: min}\nkeep_checkpoints: 1")
    marl_says("resume", "run", "stop.env_steps=500")
    logged = [row["custom"] for row in lines("run/metrics.jsonl")]
    assert logged == [{"steps": 10, "distance": each} for each in (1, 0, 1, 2, 3)] and best_steps() == 200
    marl_says("resume", "run", "stop.env_steps=600", "best_by.mode=max")
    assert best_steps() == 600


def test_with_evaluation_its_figures_count():
    train("callbacks: [lab:Logging]\nbest_by: {mode: min}\nevaluation_interval: 2")
    scored = {row["env_steps"]: row for row in lines("run/metrics.jsonl") if "evaluation" in row}
    assert best_steps() == min(scored, key=lambda steps: scored[steps]["evaluation"]["episode_return"]) == 200
    assert scored[200]["custom"].keys() == {"steps", "distance", "evaluation/steps"}
    assert scored[200]["evaluation"]["group_returns"]["default_policy"] > 0


def test_a_training_figure_never_stands_in_for_an_evaluations():
    ranking = Ranking(BestBy(metric="metrics/won"), evaluates=True, self_play=False, stages=0)
    rows = [
        {"metrics": {"won": 9}, "evaluation": {"episode_return": 0, "metrics": metrics}}
        for metrics in ({}, {"won": 1}, {})
    ]
    assert str(list(map(ranking.score, rows))) == "[nan, 1, nan]"


@pytest.mark.parametrize(("value", "custom"), [(0.5, 0.5), ({"x": 1}, {"x": 1})])
def test_a_callback_may_use_the_key_custom_itself(value, custom):
    config = config_for("ppo").callbacks(on_train_result=lambda result, **_: result.update(custom=value))
    with built(config) as trained:
        assert trained.train()["custom"] == custom


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("callbacks: nowhere:Mine", "line 6: callbacks: there is no module 'nowhere'"),
        ("callbacks: lab:Pennies", "must be a subclass of RLlibCallback"),
        ("learner_class: lab:Logging", "must be a subclass of OnPolicyLearner"),
        ("callbacks: lab:Logging\nbest_by: distanse", "Did you mean 'distance'"),
        ("loggers: {tensorboard: false}", "every run writes its file"),
    ],
)
def test_a_wrong_key_is_refused(text, cause):
    assert cause in train(text, status=2)


@pytest.mark.parametrize("name", ["nowhere:Mine", "lab:Pennies", "lab:Driftr"])
def test_a_wrong_algorithm_is_refused(name):
    assert "On the command line: algorithm: " in train("", f"algorithm={name}", status=2)


def test_a_logger_gets_every_row_goes_on_after_a_resume_and_may_fail(monkeypatch):
    wandb = mock.MagicMock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    (run := wandb.init.return_value).id = "abc"
    run.log.side_effect = [None, OSError("no network"), None, None, None]
    train("loggers: {wandb: {project: cues}}")
    marl_says("resume", "run", "stop.env_steps=500")
    assert [call.args[0]["env_steps"] for call in run.log.call_args_list] == [100, 200, 300, 400, 500]
    assert wandb.init.call_args.kwargs.items() >= {"id": "abc", "project": "cues"}.items()
    assert run.finish.call_count == 2 and lines("run/events.jsonl")[0]["kind"] == "logger_failed"


def as_trial(config):
    Path("run").mkdir()
    kind = config.algo_class
    # As Ray makes an actor of a class, and sends it to its process.
    wrapper = type("Class", (kind,), {"__module__": "ray.actor"})
    wrapper.__module__, wrapper.__name__ = "script", kind.__name__
    config.algo_class = cloudpickle.loads(cloudpickle.dumps(wrapper))
    with (
        mock.patch.object(kind, "_trial_folder", return_value=Path("run").absolute()),
        built(config) as trial,
    ):
        trial.train()


def test_a_resumed_trial_keeps_its_callbacks_and_its_learner():
    as_trial(config_for("ppo").callbacks(lab.Logging).learners(learner_class=lab.MarkedLearner))
    marl_says("resume", "run", "stop.env_steps=2000")
    _, row = lines("run/metrics.jsonl")
    assert row["custom"]["steps"] == 10 and row["learners"]["default_policy"]["marked"] == 1


def test_a_trial_of_an_own_algorithm_is_resumed_by_its_name():
    as_trial(lab.Drifter.get_default_config().environment("cue-matching"))
    assert "algorithm: lab:drifter" in Path("run/config.yaml").read_text()
    marl_says("resume", "run", "stop.env_steps=2000")
    assert lines("run/metrics.jsonl")[1]["learners"]["default_policy"]["drift"] > 0


def test_a_scripts_own_algorithm_and_loss_cannot_be_waived():
    class Local(PPO):
        pass

    config = Local.get_default_config().environment("cue-matching")
    as_trial(config.update_from_dict({"extra_loss": lambda outputs, rows: {}}))
    said = marl_says("resume", "run", "stop.env_steps=2000", "script_only=[]", status=2)
    assert "its own algorithm, extra_loss," in said and "To go on without" not in said


def test_a_trial_with_parts_that_only_its_script_holds_is_refused_by_name():
    class Local(lab.Logging):
        pass

    as_trial(config_for("ppo").callbacks(Local, on_episode_end=lambda **_: None))
    resume = ["resume", "run", "stop.env_steps=2000"]
    assert "its own callbacks, on_episode_end," in marl_says(*resume, status=2)
    assert "its own on_episode_end," in marl_says(*resume, "callbacks=lab:Logging", status=2)
    assert "policy" in marl_says("eval", "run", "--episodes", 2)
    marl_says(*resume, "callbacks=lab:Logging", "script_only=[]")
    assert lines("run/metrics.jsonl")[-1]["custom"]["steps"] == 10
