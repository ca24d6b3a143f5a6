"""A run sees through the weights of its training, or stops and says how to go on."""

import itertools
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from harness import built, config_for, events, lines, marl_says
from seeing import Seeing, eyes, write_eyes

import marl
from marl.envs.games import CueMatching
from marl.errors import ConfigError, WeightsError
from marl.runs.checkpoint import Checkpoint

SMALL = {"min_sample_timesteps_per_iteration": 100, "num_envs_per_env_runner": 2}


@pytest.fixture(autouse=True)
def _eyes(_own_folder):
    write_eyes()


def seeing(algorithm="dqn", env="seeing:Seeing", **settings):
    config = config_for(algorithm, env, **SMALL | settings)
    config._log_dir = os.getcwd()
    return built(config)


def trained_checkpoint(**settings):
    with seeing(**settings) as trained:
        trained.train()
        return trained.save_to_path("saved")


def replayed_levels(trained):
    """The values, other than 0, of the observations in the replay."""
    replay = trained.get_state()["learner_group"]["learner"]["replay"]["default_policy"]
    return set(replay["obs"].ravel().tolist()) - {0} if replay else set()


def cure(message):
    return re.search(r"accept_vision=(sha256:\w+)", str(message))[1]


def test_commands_refuse_a_changed_file_until_it_is_back_or_accepted():
    settings = {"algorithm": "ppo", "env": "seeing:Seeing", "seed": 1, "stop": {"env_steps": 1000}}
    Path("e.yaml").write_text(json.dumps(settings | {"num_envs_per_env_runner": 8}))
    marl_says("train", "e.yaml", "--local", "--out", "run")
    recorded = Path("run/config.yaml").read_text()

    shutil.move("eyes.pth", "kept.pth")
    write_eyes(1)
    for words in (
        ["eval", "run"],
        ["resume", "run", "stop.env_steps=1500"],
        ["train", "e.yaml", "start_from=run"],
    ):
        said = marl_says(*words, status=2)
        assert "was saved with other vision weights" in said and "eyes.pth" in said
    assert Path("run/config.yaml").read_text() == recorded and not lines("run/events.jsonl")
    assert "vision weights" not in marl_says("eval", "run", "--episodes", 4, "env_config.files=[kept.pth]")

    marl_says("resume", "run", "stop.env_steps=1500", f"accept_vision={cure(said)}")
    (changed,) = (each for each in lines("run/events.jsonl") if each["kind"] == "vision_changed")
    (pin,) = Checkpoint("run").manifest["vision_models"]["pins"]
    assert changed["new"] == [pin["sha256"]] != changed["old"] and pin["name"] == "Linear(eyes.pth)"
    write_eyes(2)  # what config.yaml now accepts is one change, not all
    marl_says("eval", "run", status=2)


@pytest.mark.parametrize("late", [False, True])
def test_two_models_features_never_share_a_replay(late):
    saved = trained_checkpoint(env_config={"late": late, "steps": 1000})
    write_eyes(file="other.pth", gain=2)
    settings = {"env_config": {"late": late, "steps": 1000, "files": ["other.pth"]}}
    with seeing(**settings) as trained, pytest.raises(ConfigError, match="empty any replay") as refusal:
        trained.restore_from_path(saved)
        trained.train()
    with seeing(**settings, accept_vision=cure(refusal.value)) as trained:
        trained.restore_from_path(saved)
        trained.train()
        replay = trained.get_state()["learner_group"]["learner"]["replay"]["default_policy"]
        assert (replay["obs"] == 1).sum() == 2 * late  # each env's first observation, before its model
        assert (replay["obs"] == 2).sum() >= 100 and trained.env_steps >= 200
    assert "replay now fills again" in events("vision_changed")[0]["message"]


def test_a_moved_file_or_another_env_config_keeps_the_replay():
    saved = trained_checkpoint()
    os.rename("eyes.pth", "moved.pth")
    with seeing(env_config={"files": ["moved.pth"], "steps": 7}) as trained:
        trained.restore_from_path(saved)
        assert replayed_levels(trained) == {1} and not events()


def test_swapped_files_and_an_added_model_are_refused():
    write_eyes(1, "left.pth"), write_eyes(2, "right.pth")
    saved = trained_checkpoint(env_config={"files": ["left.pth", "right.pth"]})
    added = {"files": ["left.pth", "right.pth", "eyes.pth"]}
    with seeing(env_config=added) as trained, pytest.raises(ConfigError, match="Saved: no such model"):
        trained.restore_from_path(saved)
    write_eyes(2, "left.pth"), write_eyes(1, "right.pth")
    both = r"'accept_vision=\[sha256:\w+, sha256:\w+\]'"
    with seeing(env_config={"files": added["files"][:2]}) as trained, pytest.raises(ConfigError, match=both):
        trained.restore_policy(saved)


def test_an_opponent_sees_through_the_weights_of_its_own_training():
    def create(config):
        marl.load_model(eyes, "eyes.pth")
        return CueMatching()

    marl.register_env("teams", create)
    settings = {"env": "teams", "groups": {"ours": ["agent_0"], "theirs": ["agent_1", "agent_2"]}}
    settings["fixed_groups"] = {"theirs": {"policy": trained_checkpoint(**settings)}}
    with seeing(**settings) as trained:
        trained.train()
    write_eyes(1)
    with seeing(**settings) as trained, pytest.raises(ConfigError, match="saved was saved with other vision"):
        trained.train()


def test_a_factory_that_does_not_repeat_is_refused_unless_it_is_left_unpinned():
    def drawn():
        (module := eyes()).weight.data += next(draws)
        return module

    def create(config):
        (env := Seeing(late=True)).models = [marl.load_model(drawn)]
        return env

    marl.register_env("drawn", create)
    draws = itertools.count()
    saved = trained_checkpoint(env="drawn")
    with seeing(env="drawn") as trained, pytest.raises(ConfigError, match="from its factory"):
        trained.restore_from_path(saved)
    with seeing(env="drawn", pin_factories=False) as trained:
        trained.restore_from_path(saved)


def test_a_policy_may_be_given_a_model_that_the_settings_name():
    saved = trained_checkpoint()
    write_eyes(1, "other.pth")
    with seeing(env_config={"files": ["other.pth"]}) as trained:
        trained.start_from(saved)
    assert re.search(r"through .*other\.pth.* had .*eyes\.pth", events("vision_changed")[0]["message"])
    write_eyes(1)
    with seeing(env_config={"steps": 7}) as trained, pytest.raises(ConfigError, match="other vision weights"):
        trained.start_from(saved)


def test_a_checkpoint_with_no_pins_resumes_and_gets_them():
    file = Path(trained_checkpoint(), "checkpoint.json")
    manifest = json.loads(file.read_text())
    pins = manifest.pop("vision_models")
    file.write_text(json.dumps(manifest | {"format": 5}))
    with seeing() as trained:
        trained.restore_from_path("saved")
        assert replayed_levels(trained) == {1}
        assert Checkpoint(trained.save_to_path("next")).manifest["vision_models"] == pins


@pytest.mark.parametrize(
    "settings", [{}, {"sampling": "async"}, {"num_env_runners": 1, "local": True, "max_weights_lag": 1}]
)
def test_a_push_empties_the_replay_and_outlasts_the_file(settings):
    write_eyes(file="new.pth", gain=2), write_eyes(file="newer.pth", gain=3)
    with seeing(env_config={"steps": 7}, **settings) as trained:
        trained.train()
        trained.push_perception_weights("eyes.pth")
        assert replayed_levels(trained) == {1}
        trained.push_perception_weights("new.pth")
        trained.train()
        assert replayed_levels(trained) == {2}
        trained.push_perception_weights("newer.pth", keep_replay=True)
        trained.train(), trained.train()
        saved = trained.save_to_path("saved")
    write_eyes(gain=4)
    with seeing(env_config={"steps": 7}, **settings) as trained:
        trained.restore_from_path(saved)
        trained.train()
        assert replayed_levels(trained) == {2, 3}
    assert [(each["kind"], each["old"] == each["new"]) for each in events()] == [
        ("perception_pushed", same) for same in (True, False, False)
    ]


def test_a_model_that_was_loaded_before_the_run_is_pinned_too():
    def create(config):
        (env := Seeing(late=True)).models = [model]
        return env

    marl.register_env("preloaded", create)
    model = marl.load_model(eyes, "eyes.pth")
    saved = trained_checkpoint(env="preloaded")
    write_eyes(1)
    model = marl.load_model(eyes, "eyes.pth")
    with seeing(env="preloaded") as trained, pytest.raises(ConfigError, match="other vision weights"):
        trained.restore_policy(saved)
        trained.evaluate()


def test_rebuilt_envs_keep_their_model_when_a_link_moves_and_say_when_they_find_another():
    def create(config):
        return Seeing([max(Path().glob("epoch*.pth"))])

    marl.register_env("latest", create)
    write_eyes(file="other.pth", gain=2)
    os.symlink("eyes.pth", "epoch1.pth")
    with seeing(env="latest") as trained:
        os.remove("epoch1.pth"), os.symlink("other.pth", "epoch1.pth")
        trained.env_runner_group.foreach_env_runner("build_envs")
        trained.train()
        assert replayed_levels(trained) == {1} and not events()
        os.symlink("other.pth", "epoch2.pth")
        trained.env_runner_group.foreach_env_runner("build_envs")
    assert [each["kind"] for each in events()] == ["vision_added"]


@pytest.mark.slow
def test_a_replaced_runner_with_other_weights_ends_the_run_before_it_samples():
    with seeing(num_env_runners=1) as trained:
        trained.train()
        write_eyes(gain=2)
        os.kill(*trained.env_runner_group.foreach_env_runner(lambda _: os.getpid()), signal.SIGKILL)
        with pytest.raises(WeightsError, match=r"Runner 1 has loaded other vision weights(.|\n)*marl push"):
            trained.train()
        assert replayed_levels(trained) == {1}
        saved = trained.save_to_path("saved")
    write_eyes()
    with seeing(env_stepping="processes") as trained:
        trained.restore_from_path(saved)
        trained.train()
        assert Checkpoint(trained.save_to_path("next")).manifest["vision_models"]["pins"][0]["in_training"]
    assert not events("vision_changed")
