from pathlib import Path

import pytest

from marl.errors import ConfigError
from marl.experiments import yaml_files
from marl.experiments.experiment import load_experiment, presets

BASE = "algorithm: qmix\nenv: cue-matching\n"


def load(text, *overrides, encoding="utf-8"):
    Path("mine.yaml").write_bytes(text.encode(encoding))
    return load_experiment("mine.yaml", overrides)


@pytest.mark.parametrize("name", presets())
def test_a_presets_resolved_file_is_the_same_experiment(name):
    preset = load_experiment(name)
    assert load(yaml_files.dump(preset.to_json())).to_json() == preset.to_json()
    assert preset.config().settings() == preset.settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_type_them(encoding):
    text = "algorithm: QMIX\r\nenv: cue-matching\r\nlr: 5e-4\r\nnum_workers: 2\r\nstop: {env_steps: 2e5}\r\n"
    made = load(text, "replay_capacity=200_000", "env_config.noise=1e-3", encoding=encoding)
    assert (made.algorithm, made.settings.lr, made.settings.num_env_runners) == ("qmix", 5e-4, 2)
    assert made.run.stop.env_steps == made.settings.replay_capacity == 200_000
    assert made.settings.env_config == {"noise": 0.001}


def test_extends_and_overrides_reach_inside():
    Path("base").mkdir()
    Path("base/scene_module.py").touch()
    Path("base/wide.yaml").write_text(
        "extends: active-pose\nenv: scene_module:make\nenv_config: {cameras: 4}\n"
    )
    made = load("extends: base/wide.yaml\nalgorithm: vdn\n", "env_config.people=2", "num_workers=1")
    assert (made.settings.env_config["cameras"], made.settings.env_config["people"]) == (4, 2)
    assert (made.algorithm, made.settings.num_env_runners) == ("vdn", 1)
    assert str(Path("base").resolve()) in made.run.import_folders


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold `key: value`"),
        ("env: cue-matching", "names no `algorithm`"),
        ("algorithm: qmixx", "Did you mean 'qmix'"),
        ("algorithm: ppo", "needs an `env`"),
        ("algorithm: ppo\nenv: absent:make", "no module 'absent'"),
        ("extends: mine.yaml", "circle"),
        (BASE + "num_env_runner: 2", "Did you mean 'num_env_runners'"),
        (BASE + "batch_mode: complete_episodes", "'batch_mode' is not a setting"),
        (BASE + "clip_param: 0.1", "a setting of ppo and mappo, not of qmix"),
        (BASE + "stpo: {}", "Did you mean 'stop'"),
        (BASE + "stop: {steps: 1}", "'stop.steps'.*'env_steps'"),
        (BASE + "devices: {perception: gpu}", "auto, cpu or cuda:N"),
        (BASE + "gamma: 0,99", "gamma cannot be '0,99'"),
        (BASE + "epsilon: [[5, 1], [2, 0]]", "must rise"),
        (BASE + "num_workers: 1\nnum_env_runners: 2", "one setting"),
        (BASE + "lr: 1\nlr: 2", "line 4: 'lr' is given twice"),
        (BASE + "stop:\n\tseconds: 1", "line 4.*tabs"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)
