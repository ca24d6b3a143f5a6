"""What a release stored opens, and what it offered is still there."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from harness import ROOT, lines, marl_says
from public_surface import surface
from stored_runs import COMMON, RUNS, SWEEP, actions_of, resumed

from marl.config.experiment import check_experiment
from marl.experiments.sweeps.folder import SweepFolder

STORED = ROOT / "tests/stored/f84c83e"


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_policy_acts_as_it_did(name):
    expected = np.load(STORED / f"{name}.npz")["actions"]
    assert len(set(expected)) > 1
    np.testing.assert_allclose(actions_of(STORED / name, name), expected, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_to_the_same_weights_and_moments(name):
    expected, found = dict(np.load(STORED / f"{name}.npz")), resumed(STORED / name, Path("run"))
    del expected["actions"]
    assert found.keys() >= expected.keys() and len(lines("run/metrics.jsonl")) == 2
    for key in (key for key in expected if "/adam/exp_avg" in key):  # newer parameters come last
        found[key], added = np.split(found[key], [len(expected[key])])
        assert not added.any()
    # As whole vectors, since another CPU rounds otherwise. Moments that are lost or reordered are far off.
    for kind in ("/actor.", "/objective.", "/adam/exp_avg", "/adam/exp_avg_sq", "/adam/step"):
        keys = [
            key for key in expected if kind in key and "normalizer" not in key and "reward_scale" not in key
        ]
        now, then = (np.concatenate([each[key].ravel() for key in keys]) for each in (found, expected))
        assert np.linalg.norm(now - then) <= 0.005 * np.linalg.norm(then), kind


def test_a_stored_sweep_is_reported_and_its_new_trials_are_like_its_old_ones():
    shutil.copytree(STORED / "sweep", "sweep", symlinks=True)
    assert "on 1 run" in marl_says("report", "sweep")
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
    assert then == now
    for old, new in zip(*(each.run(None, inputs) for each in sessions), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-5)


def test_the_public_surface_has_only_grown():
    assert set((STORED / "surface.txt").read_text().splitlines()) - set(surface()) == set()


def test_the_public_surface_grows_only_on_purpose():
    listed = {
        line for file in ROOT.glob("tests/stored/*/surface.txt") for line in file.read_text().splitlines()
    }
    assert set(surface()) - listed == set(), "add these to tests/stored/unreleased/surface.txt"
