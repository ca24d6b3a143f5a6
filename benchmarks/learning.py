"""Trains presets or files over seeds, one run at a time, and prints a row for each run.

    python benchmarks/learning.py active-pose --seeds 0 1 2 [--random] [--set KEY=VALUE ...]

A run that is in the output folder already is not made again.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

MARL = [sys.executable, "-m", "marl"]


def memory_of(process: psutil.Process) -> int:
    """Proportional set size, so that libraries which the processes share count once."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def train(preset: str, overrides: list[str], run: Path) -> dict[str, float]:
    start, peak = time.monotonic(), 0
    with run.with_suffix(".log").open("w") as log:
        process = psutil.Popen([*MARL, "train", preset, *overrides, "--out", run], stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(5)
    if process.returncode:
        sys.exit(f"{preset} failed; see {run.with_suffix('.log')}")
    return {"seconds": time.monotonic() - start, "gigabytes": peak / 1e9}


def measured(preset: str, overrides: list[str], run: Path, with_random: bool) -> dict[str, Any]:
    record = run / "benchmark.json"
    if not record.exists():
        cost = train(preset, overrides, run)
        scores = json.loads((run / "evaluation.json").read_text())
        if with_random:
            command = [*MARL, "eval", str(run), "--json", "--episodes", str(scores["episodes"])]
            scores = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        steps = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["env_steps"]
        record.write_text(json.dumps(scores | cost | {"env_steps": steps}))
    return json.loads(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--random", action="store_true", help="also score random play on the same episodes")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for preset in options.presets:
        for seed in options.seeds:
            run = options.out / f"{Path(preset).stem}-{seed}"
            row = measured(preset, [f"seed={seed}", *options.set], run, options.random)
            print(
                f"{run.name}: {row['env_steps']:,} steps, {row['seconds']:.0f} s, {row['gigabytes']:.1f} GB"
            )
            for player, score in {"policy": row, **row["baselines"]}.items():
                figures = {"return": score["episode_return"], **score["metrics"]}
                print(f"  {player}:", *(f"{name} {value:.3f}" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
