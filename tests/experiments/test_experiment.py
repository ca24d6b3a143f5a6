import time
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from marl.config import files
from marl.config.experiment import load_experiment
from marl.config.layers import presets
from marl.errors import ConfigError
from marl.experiments.launching import algorithm_config

BASE = "algorithm: qmix\nenv: cue-matching\n"


def load(text, *overrides, encoding="utf-8", name="mine.yaml"):
    Path(name).write_bytes(text.encode(encoding))
    return load_experiment(name, overrides)


@pytest.mark.parametrize("name", presets())
def test_a_presets_resolved_file_is_the_same_experiment(name):
    if name == "sumo-grid":
        pytest.importorskip("sumo_rl")
    preset = load_experiment(name, ["env=cue-matching"] if name.endswith("-paper") else [])
    assert load(files.dump(preset.to_json())).to_json() == preset.to_json()
    config = algorithm_config(preset)
    assert config.settings() is preset.settings
    assert type(config)().update_from_dict(config.to_dict()).settings() == preset.settings


def test_the_demo_ends_by_learning_from_rewards_on_rendered_frames():
    demo = load_experiment("active-pose-demo", [])
    stages = [each.settings.env_config for each in (demo.pretraining, demo)]
    assert [(each["tier"], each["teacher"]) for each in stages] == [("keypoints", True), ("pixels", False)]
    assert demo.settings.teacher_share == 0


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
        (BASE + "gamma: 0,99", "line 3: 0,99 has a comma. Write 0.99;"),
        (BASE + "epsilon: [[5, 1], [2, 0]]", "must rise"),
        (BASE + "num_workers: 1\nnum_env_runners: 2", "one setting"),
        (BASE + "env_config: {size: 200,000}", "line 3: 200,000 has a comma. Write 200_000;"),
        (BASE + "stop:\n  secnds: 1", "mine.yaml, line 4: 'stop.secnds'.*Did you mean 'seconds'"),
        (BASE + "num_workers: many", "line 3: num_env_runners cannot be 'many'"),
        (BASE + "stop.seconds: 1", "line 3: Dotted keys are for the command line"),
        (BASE + "lr:0.1\ngamma: 1", "line 3.*Put a space after the colon"),
        (BASE + "lr = 0.1\ngamma: 1", "line 3.*Write `key: value`"),
        (BASE + "env_config: {cameras:4}", "line 3: 'cameras:4' has no value"),
        (BASE + "env_config:\n\u00a0\u00a0a: 1", "line 4.*non-breaking space"),
        (BASE + "env_config: {a: \u201cx\u201d}", "line 3.*curly quote"),
        ("algorithm:\u00a0qmix\nenv: cue-matching", "line 2.*non-breaking space"),
        (BASE + "env_config: {a: [0,5, 1,5]}", "line 3: 0,5 has a comma"),
        (BASE + "import_folders: lib", "line 3: import_folders must be a list"),
        ("algoritm: qmix", "line 1: 'algoritm' is not a setting. Did you mean 'algorithm'"),
        ("extends: active-pos", "line 1.*Did you mean 'active-pose'"),
        (BASE + "sweep: {search: {lr: {low: 1, hihg: 2}}}", "line 3.*Did you mean 'high'"),
        (BASE + "groups: {all: [*_red]}", "line 3: found undefined alias.*put it in quotes"),
        (BASE + "env_python: |\n \n  python", r"line \d: more indented"),
        (BASE + "lr: 1\nlr: 2", "line 4: 'lr' is given twice"),
        (BASE + "stop:\n\tseconds: 1", "line 4.*tabs"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


FORMATS = {
    "é.yaml": "algorithm: QMIX\nenv: cue-matching\nlr: 5e-4\n"
    "stop:\n  env_steps: 2e5\nenv_config: {f: mes données/a b}",
    "a b.json": '{\n\t"algorithm":"QMIX",\n\t"env": "cue-matching",\n\t"lr": "0.0005",\n'
    '\t"stop": {"env_steps": 200_000},\n\t"env_config": {"f": "mes donn\\u00e9es/a b"}\n}',
    "X.TOML": 'algorithm = "QMIX"\nenv = "cue-matching"\nlr = 5e-4\n'
    'env_config.f = "mes données/a b"\n[stop]\nenv_steps = 2e5',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", FORMATS)
def test_three_formats_say_the_same(name, encoding):
    made = load(FORMATS[name].replace("\n", "\r\n"), encoding=encoding, name=name)
    assert (made.algorithm, made.settings.lr, made.run.stop.env_steps) == ("qmix", 5e-4, 200_000)
    assert made.settings.env_config == {"f": "mes données/a b"}


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("a b.json", '"lr"', '"env"', "json, line 4: 'env' is given twice; the first is on line 3"),
        ("a b.json", '"0.0005"', "0,0005", "json, line 4: 0,0005 has a comma"),
        ("a b.json", "env_steps", "steps", "json, line 5: 'stop.steps'"),
        ("X.TOML", "lr = 5e-4", 'env = "x"', "TOML, line 3: this key is given twice"),
        ("X.TOML", "5e-4", "0,0005", "TOML, line 3.*with a point"),
        ("X.TOML", '"QMIX"', "QMIX", "TOML, line 1.*Put text in quotes"),
        ("X.TOML", "env_steps", "steps", "TOML, line 6: 'stop.steps'"),
    ],
)
def test_mistakes_in_json_and_toml_have_their_lines(name, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load(FORMATS[name].replace(old, new), name=name)


def test_a_mistake_is_traced_to_the_file_or_override_that_made_it():
    Path("base.yaml").write_text(BASE + "gamma: 2")
    with pytest.raises(
        ConfigError, match=r"base.yaml, line 3: gamma cannot be 2.*\nOn the command line: 'lrr'"
    ):
        load("extends: base.yaml", "lrr=1")
    with pytest.raises(ConfigError, match="On the command line, lr: 0,1 has a comma"):
        load(BASE, "lr=0,1")
    with pytest.raises(ConfigError, match=r"line 6: this is not UTF-8.*Save it as UTF-8"):
        load(FORMATS["é.yaml"], encoding="cp1252")


def test_an_envs_own_values_follow_the_documented_rules():
    typed = "a: no, b: 'no', c: None, d: 2e5, e: 2.5e-1, f: 010, g: 1:30, h: 2026-01-02, i: 0x1F, j: y, k: On"
    found = load(BASE + f"env_config: {{{typed}, l: !!str 5, m: ~}}").settings.env_config
    expected = [False, "no", None, 200_000, 0.25, 10, "1:30", "2026-01-02", "0x1F", "y", True, "5", None]
    assert [(each, type(each)) for each in found.values()] == [(each, type(each)) for each in expected]


def test_anchors_merges_and_text_with_tabs_are_kept():
    text = "env_config:\n  a: &a {x: 1, y: 2}\n  b:\t{<<: *a, y: 3}\n  table: |\n    a:\tb\t\n"
    found = load(BASE + text + '  c: "\\ud83d\\ude00"').settings.env_config
    assert found == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}, "table": "a:\tb\t\n", "c": "\U0001f600"}


def test_values_mean_what_they_look_like():
    expected = {"a": 200_000, "b": 10, "c": "1:30", "d": "2026-01-02", "e": "my run #2: é", "f": 0.001}
    texts = {"a": "2e5", "b": "010", "c": "1:30", "d": "2026-01-02", "e": "my run #2: é", "f": "1e-3"}
    found = load(BASE, *(f"env_config.{key}={text}" for key, text in texts.items())).settings.env_config
    assert found == expected and type(found["a"]) is int


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.yaml",
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)),
            "more than 50,000 values",
        ),
        (
            "a.yaml",
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
            "more than 32 deep",
        ),
        ("a.yaml", "a: &a [*a]", "line 1: it nests more than 32 deep"),
        ("a.json", "[" * 500_000, "more than 32 deep"),
        ("a.toml", "a = " + "[" * 500_000, "more than 32 deep"),
        ("a.toml", "a." * 100_000 + "a = 1", "more than 32 deep"),
        ("a.yaml", "#" * 2**21, "too large"),
    ],
    ids=range(7),
)
def test_limits_refuse_at_once(name, text, message):
    start = time.process_time()
    with pytest.raises(ConfigError, match=message):
        load(text, name=name)
    assert time.process_time() - start < 3


WORDS = (
    st.text() | st.text("0123456789,._e-+: \u00a0") | st.sampled_from(["no", "null", "2e5", "1:30", "010"])
) | st.sampled_from(["2026-01-02", "word " * 20 + "end", f"a{' ' * 70}b"])


@given(
    st.dictionaries(
        WORDS, WORDS | st.floats(allow_nan=False) | st.integers() | st.lists(WORDS, max_size=2), max_size=3
    )
)
def test_what_is_written_reads_back(values):
    Path("dumped.yaml").write_text(text := files.dump({"values": values}))
    assert files.read(Path("dumped.yaml")).values == yaml.safe_load(text) == {"values": values}
