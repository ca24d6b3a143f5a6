"""The time and the memory of `marl report`, on made-up runs: `python benchmarks/reports.py`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from marl.config.experiment import load_experiment
from marl.runs.folder import RunFolder

CASES = {"100 metrics": (3, 200, 100), "100,000 lines": (1, 100_000, 10)}  # runs, lines and metrics
PARTS = ("simulator", "perception", "policy", "transfer", "learner", "idle")


def write_run(path: Path, seed: int, lines: int, metrics: int) -> None:
    rng, experiment = np.random.default_rng(seed), load_experiment("cue-matching", [f"seed={seed}"])
    with closing(RunFolder.create(experiment.to_json(), path)), (path / "metrics.jsonl").open("w") as file:
        for line in range(1, lines + 1):
            row = {"iteration": line, "env_steps": 1024 * line, "seconds": line, "time": line}
            row |= {"episode_return": rng.random(), "time_split": dict.fromkeys(PARTS, 0.1)}
            row |= {"metrics": {f"metric_{id}": rng.random() for id in range(metrics)}}
            row |= {"learners": {"default_policy": {f"loss_{id}": rng.random() for id in range(10)}}}
            print(json.dumps(row), file=file)


def main() -> None:
    for name, (runs, lines, metrics) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(runs):
                write_run(Path(folder, f"runs/{seed}"), seed, lines, metrics)
            start, command = time.monotonic(), [sys.executable, "-m", "marl", "report", "runs"]
            report = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(report.pid, 0)
            assert not status
            spent = f"{time.monotonic() - start:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU)"
            print(f"{name}: {spent}, {usage.ru_maxrss / 1e3:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
