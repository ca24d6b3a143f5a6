"""The runs and recordings that benchmarks keep between calls."""

import importlib
import signal
import threading
from pathlib import Path

import pytest
from harness import ROOT

from marl.errors import MarlError
from marl.recordings.folder import Recording


@pytest.fixture
def kept_runs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("kept_runs")
    monkeypatch.setattr(module, "stopping", threading.Event())
    return module


def test_a_recording_is_kept_only_for_the_same_settings(kept_runs):
    def recorded(steps):
        return kept_runs.recorded("cue-matching", [f"env_config.steps={steps}"], "random", 2, Path("demos"))

    short, long = recorded(3), recorded(5)
    assert [len(next(Recording(each).episodes())["step"]) for each in (short, long)] == [4, 6]
    written = short.stat().st_mtime_ns
    assert recorded(3) == short and short.stat().st_mtime_ns == written


def test_a_signal_during_a_run_ends_the_benchmark_and_is_not_caught_afterwards(kept_runs, monkeypatch):
    def interrupted(*_):
        signal.raise_signal(signal.SIGTERM)
        raise MarlError("`marl train` ended with status 143")

    monkeypatch.setattr(kept_runs.KeptRun, "finish", interrupted)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="130"):
        kept_runs.trained("cue-matching", [], 1, Path("runs"))
    assert signal.getsignal(signal.SIGTERM) == before
