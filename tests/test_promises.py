"""What a release stored opens, and what its docs showed is still there."""

import inspect
import json
import pkgutil
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import typer
from harness import ROOT, built, config_for, lines, marl_says
from stored_runs import COMMON, RUNS, SWEEP, actions_of, resumed

from marl.algorithms.nn.mixers import MonotonicMixer
from marl.algorithms.nn.weights import load_weights
from marl.cli import app
from marl.config import files
from marl.config.algorithm_settings import QMIXSettings
from marl.config.experiment import check_experiment, load_experiment
from marl.config.layers import presets
from marl.config.migrations import upgrade_settings, upgrade_trial
from marl.envs.registry import BUNDLED
from marl.experiments.sweeps.folder import SweepFolder
from marl.runs.checkpoint import Checkpoint
from marl.runs.folder import read_config
from marl.schema.values import scheduled

STORED = ROOT / "tests/stored/f84c83e"
each_run = pytest.mark.parametrize(
    "run",
    [file.with_suffix("") for file in sorted(ROOT.glob("tests/stored/*/*.npz"))],
    ids=lambda run: f"{run.parent.name}-{run.name}",
)


@each_run
def test_a_stored_policy_acts_as_it_did(run):
    expected = np.load(f"{run}.npz")["actions"]
    assert len(set(expected)) > 1
    np.testing.assert_allclose(actions_of(run, run.name), expected, atol=1e-5)


def former_name(key):
    return key.replace("log_alpha", "temperatures.0").replace("value_offset", "level")


def as_before_format_6(found, expected):
    """Today's arrays with their former names and units, and each of Adam's moments as one vector.

    There was one step count, which is that of the parameters that every update reaches.
    """
    old = {former_name(key): array for key, array in found.items()}
    for key in (key for key in old if "temperatures" in key and "/step/" not in key):
        old[key] = old[key] * (9 if "/exp_avg_sq/" in key else 3 if "/exp_avg/" in key else 1 / 3)
    for key in (key for key in expected if "/adam/" in key):
        group = key.split("/")[0]
        names = [each.removeprefix(f"{group}/") for each in expected if each.startswith(f"{group}/")]
        parts = [old[f"{key}/{name}"].ravel() for name in names if f"{key}/{name}" in old]
        assert len(parts) == sum(each.startswith(f"{key}/") for each in old)
        old[key] = np.max(parts, 0) if key.endswith("/step") else np.concatenate(parts)
    return old


@each_run
def test_a_stored_run_resumes_to_the_same_weights_and_moments(run):
    expected, found = dict(np.load(f"{run}.npz")), resumed(run, Path("run"))
    del expected["actions"]
    if any(key.endswith("/adam/step") for key in expected):
        found = as_before_format_6(found, expected)
    assert found.keys() >= expected.keys() and len(lines("run/metrics.jsonl")) == 2
    # As whole vectors, since another CPU rounds otherwise. Moments that are lost or reordered are far off.
    for kind in ("/actor.", "/objective.", "/adam/exp_avg", "/adam/exp_avg_sq", "/adam/step"):
        keys = [
            key for key in expected if kind in key and "normalizer" not in key and "reward_scale" not in key
        ]
        now, then = (np.concatenate([each[key].ravel() for key in keys]) for each in (found, expected))
        assert np.linalg.norm(now - then) <= 0.005 * np.linalg.norm(then), kind


@pytest.mark.parametrize(
    "name",
    ["b75ac04/rules", "b75ac04/masac", "b75ac04/ppo", "b75ac04/mappo", "4976738/qmix", "4976738/images"],
)
def test_a_stored_config_repeats_its_run(name):
    run = ROOT / "tests/stored" / name
    marl_says("train", run / "config.yaml", "--out", "again")
    then, now = (Checkpoint(each).read("policy")["default_policy"] for each in (run, "again"))
    now |= {former_name(key): array for key, array in now.items()}
    for key in then:
        np.testing.assert_allclose(now[key], then[key], atol=1e-3, err_msg=key)


def test_a_first_releases_config_gets_that_releases_defaults_wherever_it_lies():
    shutil.copy(STORED / "qmix/config.yaml", "mine.yaml")
    settings = load_experiment("mine.yaml").settings
    assert not any([settings.layer_norm, settings.advantage_learning, settings.robust_normalization])
    assert settings.evaluation_limit == 100_000


@pytest.mark.parametrize("name", ["rules", "masac", "mappo"])
def test_a_stored_run_of_a_users_algorithm_gets_the_former_defaults_of_its_family(name):
    run = ROOT / "tests/stored/b75ac04" / name
    stored = files.read(run / "config.yaml").values
    own, built_in = (upgrade_settings(stored, each, run) for each in ("lab:Own", stored["algorithm"]))
    assert own == built_in and own["robust_normalization"] is False


def test_the_values_that_a_stored_run_chose_by_rule_are_written_down():
    shutil.copytree(ROOT / "tests/stored/b75ac04/rules", "run", symlinks=True)
    row = {"env_steps": 100_000, "learners": {"default_policy": {"gamma": 0.98, "epsilon": 0.15}}}
    Path("run/metrics.jsonl").write_text(json.dumps(row) + '\n{"env_st')
    settings = load_experiment("run/config.yaml").settings
    assert settings.gamma == 0.98
    found = [scheduled(settings.epsilon, steps) for steps in (5000, 100_000, 800_000, 3_000_000)]
    assert found == pytest.approx([0.525, 0.15, 0.1, 0.05], abs=1e-3)
    sizes = [scheduled(settings.train_batch_size_per_learner, steps) for steps in (0, 10**5, 10**6)]
    assert sizes == [128, 256, 512] and scheduled(settings.tau, 8000) == pytest.approx(0.1 / 3, rel=0.01)


@pytest.mark.parametrize(("release", "former"), [("b75ac04", (0, False)), ("4976738", (0.05, True))])
def test_a_stored_sweep_keeps_its_defaults_and_a_new_one_gets_todays(release, former):
    shutil.copytree(ROOT / "tests/stored" / release / "sweep", "old", symlinks=True)
    old = SweepFolder.open(Path("old"))
    then, now = (each.experiment_of({}).settings for each in (old, SweepFolder(Path("new"), old.experiment)))
    assert (then.advantage_floor, then.robust_normalization, then.layer_norm) == (*former, True)
    assert (now.advantage_floor, now.robust_normalization) == (0.15, True)
    assert (then.min_critic_width, now.min_critic_width) == (0, 128)


@pytest.mark.parametrize(("sweep_format", "advantage_learning"), [(2, 0), (3, 0.8), (4, 0.8)])
def test_a_stored_sweep_of_qmix_keeps_its_mixer_and_its_advantage_learning(sweep_format, advantage_learning):
    values = upgrade_trial({}, QMIXSettings, sweep_format)
    assert values["advantage_learning"] == advantage_learning
    assert values["advantage_clip"] is None and values["mixer_skip"] is False
    assert upgrade_trial({}, QMIXSettings, 5) == {}


def test_a_stored_sweep_of_a_users_algorithm_gets_its_familys_former_defaults_unless_it_has_its_own():
    class Own(QMIXSettings):
        advantage_learning: float = 0.5

    expected = upgrade_trial({}, QMIXSettings, 4)
    assert expected.pop("advantage_learning") == 0.8 and expected["mixer_skip"] is False
    assert upgrade_trial({}, Own, 4) == expected


def test_a_stored_mixer_gains_no_skip_connection_in_todays_network():
    saved = Checkpoint(STORED / "qmix")
    weights = saved.read("training")["learner_group"]["learner"]["rl_module"]["default_policy"]
    mixer = MonotonicMixer(saved.team.groups[0], saved.manifest["network"] | {"mixer_skip": True})
    load_weights(mixer, weights, "objective.mixer.")
    assert not mixer.has_skip


def test_a_stored_critic_keeps_its_width_in_todays_config_and_goes_on_learning(monkeypatch):
    monkeypatch.setattr("marl.algorithms.objectives.ppo.FEW_INPUTS", 16)  # the stored game is tiny

    def critic_head(state):
        return state["learner_group"]["learner"]["rl_module"]["default_policy"][
            "objective.critic.head.weight"
        ]

    settings = {key: value for key, value in (COMMON | RUNS["images"]).items() if key != "stop"}
    saved = Checkpoint(STORED / "images")
    with built(config_for(**settings)) as today:
        wide = critic_head(today.get_state())
        assert wide.shape == (1, 128)
        today.save_to_path("wide")
        for _ in range(2):  # also from the checkpoint that today's config then saves
            today.restore_from_path(saved)
            stored = critic_head(saved.read("training"))
            assert stored.shape == (1, 8) and np.array_equal(critic_head(today.get_state()), stored)
            today.train()
            assert not np.array_equal(critic_head(today.get_state()), stored)
            saved = Checkpoint(today.save_to_path())
        today.restore_from_path("wide")
        assert np.array_equal(critic_head(today.get_state()), wide)


@pytest.mark.parametrize(("saved_width", "share_weights"), [(0, True), (12, True), (12, False), (200, True)])
def test_start_from_takes_a_critic_of_any_width(saved_width, share_weights, monkeypatch):
    monkeypatch.setattr("marl.algorithms.objectives.ppo.FEW_INPUTS", 0)
    settings = {"model_config": {"fcnet_hiddens": [16, 8]}, "share_weights": share_weights}

    def critic(algorithm):
        weights = algorithm.get_state()["learner_group"]["learner"]["rl_module"]["default_policy"]
        return {name: each for name, each in weights.items() if name.startswith("objective.critic.")}

    with built(config_for("mappo", min_critic_width=saved_width, **settings)) as earlier:
        path, expected = earlier.save_to_path(), critic(earlier)
    with built(config_for("mappo", seed=1, **settings)) as later:
        later.start_from(path)
        np.testing.assert_equal(critic(later), expected)


def test_a_stored_sweeps_loggers_become_its_trials_own(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)  # neither package is installed
    shutil.copytree(ROOT / "tests/stored/b75ac04/sweep", "old", symlinks=True)
    loggers = {"tensorboard": True, "wandb": {"project": "cues", "log_config": True}, "mlflow": True}
    (trial,) = Path("old").glob("000*")
    for file in (Path("old/experiment.yaml"), trial / "config.yaml"):  # a lone run records `sweep` too
        sweep = {"grid": {"lr": [0.01]}, "loggers": loggers}
        file.write_text(files.dump(files.read(file).values | {"sweep": sweep}))
    new = SweepFolder.open(Path("old")).experiment_of({"lr": 0.02})
    assert new.run.loggers == {"wandb": {"project": "cues"}, "mlflow": {}}
    assert check_experiment("run", read_config(trial).values).run.loggers == {}


def test_a_stored_sweep_is_reported_and_its_new_trials_are_like_its_old_ones():
    shutil.copytree(STORED / "sweep", "sweep", symlinks=True)
    assert "covering 1 run" in marl_says("report", "sweep")
    wider = check_experiment(
        "sweep",
        COMMON | SWEEP | {"sweep": {"grid": {"lr": [0.01, 0.02]}}, "import_folders": ["/nonexistent"]},
    )
    for folder in (SweepFolder.open(Path("sweep")), SweepFolder(Path("sweep"), wider)):
        assert folder.trials[0].status == "done"
        settings = folder.experiment_of({"lr": 0.02}).settings
        assert settings.conv_grids is settings.layer_norm is settings.normalize_rewards is False


def test_a_stored_export_and_todays_agree():
    marl_says("export", STORED / "recurrent", "--out", "now.onnx")
    sessions = [onnxruntime.InferenceSession(file) for file in (STORED / "recurrent.onnx", "now.onnx")]
    then, now = (
        json.loads(each.get_modelmeta().custom_metadata_map["marl"]) | {"marl": ""} for each in sessions
    )
    random = np.random.default_rng(0)
    inputs = {
        "obs": random.random((50, 2, 5), np.float32),
        "present": np.ones((50, 2), bool),
        "action_mask": np.ones((50, 2, 1, 4), bool),
        "memory": random.random((50, 2, 5), np.float32),
    }
    for agent in then["agents"]:  # names had quotes, as the changelog says
        agent["name"] = agent["name"].strip("'")
    assert then == now
    for old, new in zip(*(each.run(None, inputs) for each in sessions), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-5)


# Documented names that are gone, as documented.txt lists them, and as the changelog names them.
REMOVED = {"key sweep loggers": "`sweep.loggers`"}


def test_every_name_that_the_released_docs_show_still_exists():
    """A line of documented.txt is a kind, a name, and perhaps one of its parameters, flags or keys."""
    commands = typer.main.get_command(app).commands
    tables = runpy.run_path(ROOT / "docs/settings_tables.py")

    def exists(kind, name, part=None):
        if kind == "python":
            try:
                found = pkgutil.resolve_name(name)
            except (AttributeError, ImportError):
                return False
            return part is None or part in inspect.signature(found).parameters
        if kind == "command":
            return name in commands and part in [None, *(o for p in commands[name].params for o in p.opts)]
        if kind == "key":
            return any(row.startswith(f"| `{part}` ") for row in tables["rows"](tables["TABLES"][name][0]))
        return name in {"env": BUNDLED, "preset": presets()}[kind]

    listed = (ROOT / "tests/stored/b75ac04/documented.txt").read_text().splitlines()
    assert {line for line in listed if not exists(*line.split())} == REMOVED.keys()
    assert all(name in (ROOT / "CHANGELOG.md").read_text() for name in REMOVED.values())
