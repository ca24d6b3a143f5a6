"""`output` and `marl record`."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import seeing
from harness import events, marl_says, trainer_for

from marl.errors import ConfigError, WeightsError
from marl.learning.recorded_streams import streams_of
from marl.recordings.folder import Appender, Recording

SHORT = {"train_batch_size_per_learner": 64, "num_epochs": 1, "min_sample_timesteps_per_iteration": 1}


def episodes(folder):
    return list(Recording(folder).episodes())


def steps_in(folder):
    return sum(len(each["step"]) - 1 for each in episodes(folder))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("cue-matching", {"max_episode_steps": 7, "team_reward": "sum"}),
        ("small_games:Masked", {"frame_stack": 3}),
        ("small_games:Survival", {"individual_rewards": True}),
        ("small_games:Turns", {}),
        ("small_games:Pointing", {}),
        ("cameras:Spots", {"env_config": {"leaves": True}, "resize_images": [8, 8]}),
        ("cameras:Spots", {"env_config": {"leaves": True}, "perception": "cameras:small", "frame_stack": 2}),
        ("marl.envs.games:TwoStep", {}),
    ],
)
def test_a_recording_gives_the_rows_that_sampling_gave(env, settings):
    with trainer_for("mappo", env, output="steps", **settings) as trainer:
        (runner,) = trainer.runners.runners.values()
        sample = runner.collect(41)
        trainer.loop.on_recorded(0, sample.recorded)
    (sampled,) = sample.rollout.streams.values()
    (read,) = streams_of(episodes("steps"), trainer.team, trainer.settings, runner.perception).values()
    if "Pointing" in env:  # the env was given these
        sampled["action"] = sampled["action"].clip(-1, 1)
    assert read.keys() == sampled.keys() and read["acted"].any(1).sum() == 41
    for name in read.keys() - {"log_prob", "seam"}:
        assert read[name].dtype == sampled[name].dtype, name
        np.testing.assert_allclose(read[name] * 1.0, sampled[name] * 1.0, atol=1e-5, err_msg=name)


def test_output_holds_every_step_and_changes_nothing():
    weights = []
    for output in (None, "steps"):
        settings = SHORT | {"num_envs_per_env_runner": 3, "evaluation_interval": 1}
        with trainer_for("ppo", output=output, env_vars={"TOKEN": "hunter2-hunter2"}, **settings) as trainer:
            trainer.train(), trainer.train()
            weights.append(trainer.learners.acting_weights())
    np.testing.assert_equal(*weights)
    assert steps_in("steps") == trainer.env_steps
    assert not any(b"hunter2" in file.read_bytes() for file in Path("steps").iterdir())


def test_async_envs_are_recorded():
    with trainer_for("ppo", output="steps", sampling="async", num_envs_per_env_runner=2, **SHORT) as trainer:
        trainer.train(), trainer.train()
    assert steps_in("steps") >= trainer.env_steps
    for episode in episodes("steps"):
        hits = episode["action"][:-1, :, 0] == episode["obs"][:-1, :, :4].argmax(-1)
        np.testing.assert_allclose(episode["reward"][:-1, 0], hits.mean(1))


def test_a_full_disk_costs_the_episodes_but_not_the_run(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with trainer_for("ppo", output="steps", **SHORT) as trainer:
        with monkeypatch.context() as patch:
            patch.setattr(Appender, "append", full)
            trainer.train(), trainer.train()
        trainer.train()
    assert "No space left" in events("recording_failed")[0]["message"] and 64 <= steps_in("steps") < 192


def test_record_plays_a_script_random_actions_or_a_policy():
    said = marl_says("record", "cue-matching", "--script", "experts:cue", "--episodes", 7, "--out", "expert")
    assert "7 episodes and 70 steps" in said and "Mean return: 10" in said
    marl_says("record", "cue-matching", "--script", "random", "--episodes", 7, "--out", "random")
    assert sum(each["reward"][:, 0].sum() for each in episodes("random")) < 35
    marl_says("train", "cue-matching", "algorithm=bc", "input=expert", "input_updates=100", "--out", "run")
    marl_says("record", "run", "num_envs_per_env_runner=3", "--episodes", 5, "--out", "clone")
    assert [each["reward"][:, 0].sum() for each in episodes("clone")] == [10] * 5


def test_record_says_how_to_get_other_episodes_and_nothing_of_learning(caplog):
    words = "record", "cue-matching", "--script", "random", "--episodes", 2, "--out"
    marl_says(*words, "first"), marl_says(*words, "more", "seed=1")
    assert caplog.messages == ["Recording with seed 0. For other episodes next time, give seed=1."]
    assert (episodes("first")[0]["obs"] != episodes("more")[0]["obs"]).any()


def test_record_outlasts_a_live_runs_old_checkpoint(monkeypatch):
    marl_says(
        "train", "cue-matching", "stop.env_steps=1", "min_sample_timesteps_per_iteration=1", "--out", "run"
    )
    monkeypatch.setattr("marl.experiments.scoring.is_running", lambda folder: True)
    monkeypatch.setattr(
        "marl.experiments.recording.plan_experiment", lambda _: shutil.rmtree("run/checkpoints")
    )
    assert "Recorded 1 episodes" in marl_says("record", "run", "--episodes", 1, "--out", "demos")


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--out", "new"], "has no trained policy"),
        (["--script", "random", "--out", "."], "is in use already"),
        (["--script", "nowhere:expert", "--out", "new"], "no module 'nowhere'"),
    ],
)
def test_record_refuses_by_name(words, problem):
    Path("taken").touch()
    assert problem in marl_says("record", "cue-matching", *words, status=2)
    assert not Path("new").exists()


def test_a_scripts_impossible_action_is_not_recorded():
    said = marl_says("record", "cue-matching", "--script", "experts:nonsense", "--out", "new", status=1)
    assert "The action 17 of 'agent_0' does not fit" in said and not Path("new").exists()


def test_a_script_leaves_fixed_groups_to_their_players():
    groups = "groups={a: agent_0, b: agent_1}", "fixed_groups={b: {script: 'fakes:next_cue'}}"
    words = "--script", "experts:cue", "--episodes", 1, "--out", "demos"
    marl_says("record", "cue-matching", "env=fakes:Duel", *groups, *words)
    first, second = episodes("demos")[0]["action"][:-1, :, 0].T
    assert ((first + 1) % 4 == second).all() and len({*first}) > 1


def test_steps_through_another_vision_model_are_refused():
    seeing.write_eyes()
    with trainer_for("ppo", "seeing:Seeing", output="steps", **SHORT) as trainer:
        trainer.train()
    with trainer_for("bc", None, input="steps") as trainer:
        (pin,) = json.loads(Path(trainer.save_to_path("clone"), "checkpoint.json").read_text())[
            "vision_models"
        ]["pins"]
    assert pin["source"] == "eyes.pth"
    with trainer_for("dqn", "seeing:Seeing", input="steps") as trainer:
        with pytest.raises(WeightsError, match="takes no pushed weights"):
            trainer.vision.push("eyes.pth")
        assert trainer.vision.pushed == {}
    seeing.write_eyes(shift=1)
    refused = pytest.raises(ConfigError, match=r"(?s)another vision model.*Recorded: Linear from eyes\.pth")
    with refused as refusal, trainer_for("dqn", "seeing:Seeing", input="steps"):
        pass
    accepted = str(refusal.value).rpartition("accept_vision=")[2]
    with trainer_for("dqn", "seeing:Seeing", input="steps", accept_vision=accepted) as trainer:
        assert trainer.deployment.sources


@pytest.mark.slow
def test_remote_runners_record_and_remote_learners_learn():
    remote = {"num_env_runners": 1, "num_learners": 1, "num_cpus_per_env_runner": 0.5}
    marl_says("record", "cue-matching", "--script", "experts:cue", "--episodes", 20, "--out", "demos")
    with trainer_for("vdn", input="demos", input_updates=500, output="steps", **remote) as trainer:
        while trainer.loop.owes_updates:
            trainer.train()
        assert trainer.evaluate()["env_runners"]["episode_return_mean"] > 9 and not trainer.env_steps
        trainer.training_step()
    assert steps_in("steps") == trainer.env_steps > 0
