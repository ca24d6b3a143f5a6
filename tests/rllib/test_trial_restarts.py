"""A Tune trial that is started again in its folder."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import experts
import pytest
from harness import built, command, config_for, lines, until
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from seeing import write_eyes

from marl.algorithms import PPO
from marl.envs.games import CueMatching

SMALL = {"train_batch_size_per_learner": 64, "num_epochs": 1, "min_sample_timesteps_per_iteration": 0}


@contextmanager
def attempt(id="first", restored=None, **settings):
    """What Tune does with a trial, short of an actor."""
    Path("run").mkdir(exist_ok=True)
    with (
        mock.patch.object(PPO, "_trial_folder", return_value=Path("run").absolute()),
        mock.patch.object(PPO, "trial_id", id),
        built(config_for("ppo", **SMALL, **settings)) as trial,
    ):
        if restored:
            trial.restore(str(Path(restored).absolute()))
        yield trial


def steps(trial, iterations=1):
    return [trial.train()["timesteps_total"] for _ in range(iterations)]


def abandoned():
    return [int(each.name[-12:]) for each in Path("run").glob("checkpoints/abandoned_*")]


def last_message():
    return lines("run/events.jsonl")[-1]["message"]


@pytest.mark.parametrize("restored", [None, "run/checkpoint_000000"])
def test_it_goes_on_from_its_last_checkpoint_where_tune_has_none_or_an_older_one(restored):
    with attempt() as trial:
        steps(trial)
        trial.save_to_path("run/checkpoint_000000")
        steps(trial, 2)
    with attempt(restored=restored) as trial:
        assert steps(trial) == [256] and trial.iteration == 4
    assert [row["env_steps"] for row in lines("run/metrics.jsonl")] == [64, 128, 192, 256]
    assert last_message() == "Resumed at 192 env steps, from step_000000000192." and not abandoned()


def test_its_own_older_checkpoint_with_other_settings_is_a_schedulers_choice():
    with attempt() as trial:
        steps(trial)
        trial.save_to_path("run/checkpoint_000000")
        steps(trial, 2)
    with attempt(restored="run/checkpoint_000000", lr=0.01) as trial:
        assert steps(trial) == [128] and abandoned() == [192]


def test_updates_on_input_count_as_progress(monkeypatch):
    monkeypatch.setattr("marl.training.recordings.ROUND_UPDATES", 2)
    given = {"input": experts.write("demos", CueMatching(), seeds=[0]), "input_updates": 6}
    with attempt(**given) as trial:
        steps(trial)
        trial.save_to_path("run/checkpoint_000000")
        steps(trial)
    with attempt(restored="run/checkpoint_000000", **given) as trial:
        assert steps(trial, 2) == [0, 64] and not abandoned()
    with attempt(restored="run/checkpoint_000000", lr=0.01, **given) as trial:
        assert steps(trial) == [0] and 70 in abandoned()
    assert [row["input_updates"] for row in lines("run/metrics.jsonl")] == [2, 4]


def test_it_answers_a_push_after_an_iteration():
    write_eyes()
    with ThreadPoolExecutor() as pusher, attempt(env="seeing:Seeing") as trial:
        pushed = pusher.submit(command, "push", "run", "eyes.pth")
        until(lambda: pushed.done() or list(Path("run").glob("push-*.request")))
        trial.train()
        assert "Linear" in pushed.result(60).stdout and "has new weights, from eyes.pth" in last_message()


def test_a_damaged_checkpoint_is_passed_over():
    for _ in range(2):
        with attempt() as trial:
            steps(trial)
    Path("run/checkpoints/step_000000000128/training.safetensors").write_text("torn")
    with attempt() as trial:
        assert steps(trial) == [128]
    assert [event["kind"] for event in lines("run/events.jsonl")[-2:]] == ["checkpoint_damaged", "resumed"]


def test_a_new_trial_in_a_used_folder_starts_anew():
    with attempt() as trial:
        steps(trial, 2)
    with attempt("second"):
        pass  # it dies before its first iteration
    with attempt("second") as trial:
        assert steps(trial) == [64]
    assert abandoned() == [128] and "held another trial" in last_message()


@pytest.mark.parametrize(("id", "expected"), [("first", 192), ("second", 64)])
def test_tunes_results_tell_whose_an_older_folder_is(id, expected):
    with attempt() as trial:
        steps(trial, 2)
    Path("run/logs/.lineage").unlink()
    Path("run/result.json").write_text('{"trial_id": "first"}\n')
    with attempt(id) as trial:
        assert steps(trial) == [expected]


def test_a_clone_starts_from_its_donor_and_after_a_failure_from_its_own_steps():
    with attempt("donor", seed=1) as trial:
        steps(trial)
        trial.save_to_path("donor")
    shutil.rmtree("run")
    with attempt() as trial:
        steps(trial, 4)
    with attempt(restored="donor", lr=0.01) as trial:
        assert steps(trial, 2) == [128, 192] and abandoned() == [256]
    with attempt(restored="donor", lr=0.01) as trial:  # Tune knows of no later checkpoint
        assert steps(trial) == [256]
    with attempt(restored="donor", lr=0.02) as trial:  # cloned once more
        assert steps(trial) == [128]


@pytest.mark.slow
def test_max_failures_and_then_tuner_restore_lose_no_steps(tmp_path):
    class Failing(RLlibCallback):
        def on_train_result(self, *, result, **_):
            if result["training_iteration"] in (2, 4):
                raise RuntimeError("out of memory")

    config = config_for("ppo", **SMALL).callbacks(Failing)
    once = tune.FailureConfig(max_failures=1)
    run = tune.RunConfig("trial", str(tmp_path), stop={"training_iteration": 5}, failure_config=once)
    assert tune.Tuner(PPO, param_space=config, run_config=run).fit().errors
    (result,) = tune.Tuner.restore(
        str(tmp_path / "trial"), PPO, resume_errored=True, param_space=config
    ).fit()
    folder = Path(result.path)
    assert [row["timesteps_total"] for row in lines(folder / "result.json")] == [64, 192, 320]
    assert [event["kind"] for event in lines(folder / "events.jsonl")] == ["resumed"] * 2
    assert not list(folder.glob("checkpoints/abandoned*"))
