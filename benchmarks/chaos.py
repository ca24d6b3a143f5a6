"""Trains active-pose while killing or freezing one of its processes at intervals, then again undisturbed.

    python benchmarks/chaos.py [--minutes 30] [--every 30] [--calm-minutes N]
                               [--experiment active-pose KEY=VALUE ...]

The second run takes as many env steps as the first did, or `--calm-minutes`, and then its error is not
compared. Exits 1 if the error or the memory grows, or a process is left.
"""

import argparse
import itertools
import json
import math
import os
import random
import signal
import statistics
import sys
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from kept_runs import MARL

# The default timeout suits a real Unreal binary; a step here takes some 20 ms.
SETTINGS = ["perception_sharing=gpu", "step_timeout_s=2", "stop.seconds=null"]
MARK = "MARL_CHAOS"


def memory_of(process: psutil.Process) -> int:
    """Proportional set size, so that libraries which the processes share count once."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def marked(mark: str) -> list[psutil.Process]:
    return [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(MARK) == mark
    ]


def victims(run: Path, trainer: psutil.Process) -> dict[str, list[psutil.Process]]:
    """Only descendants of our own trainer, whatever the file says."""
    ours = {each.pid: each for each in trainer.children(recursive=True)}
    pids: dict[str, list[int]] = {"simulator": [], "runner": [], "model server": []}
    for process in json.loads((run / "placement.json").read_text())["processes"]:
        pids.get(process["role"], []).append(process["pid"])
        pids["simulator"] += [each["pid"] for each in process["simulators"]]
    found = {role: [ours[pid] for pid in listed if pid in ours] for role, listed in pids.items()}
    with suppress(psutil.Error):
        found["env process"] = [
            each for each in ours.values() if "marl.envs.hosting" in " ".join(each.cmdline())
        ]
    return {role: processes for role, processes in found.items() if processes}


def rows_of(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []


def recovered_pace(rows: list[dict[str, Any]], every_s: float) -> float:
    """Env steps a second of the iterations that begin in the third quarter between two blows.

    A shared machine's speed drifts between two runs, but these minutes are the run's own.
    """
    pairs = [
        (after["env_steps"] - before["env_steps"], after["time"] - before["time"])
        for before, after in itertools.pairwise(rows)
        if 0.5 <= (before["time"] - rows[0]["time"]) / every_s % 1 < 0.75
    ]
    return sum(steps for steps, _ in pairs) / (sum(seconds for _, seconds in pairs) or math.nan)


def train(run: Path, experiment: list[str], every_s: float, until_s: float = 0) -> dict[str, Any]:
    mark, dice, blows, memory = str(uuid.uuid4()), random.Random(0), Counter[str](), []
    latest = {each.partition("=")[0]: each for each in [*SETTINGS, *experiment[1:]]}  # a key may come once
    command = [*MARL, "train", experiment[0], *latest.values(), "--out", run]
    seen: set[psutil.Process] = set()
    deck: list[tuple[str, signal.Signals]] = []
    with run.with_suffix(".log").open("w") as log:
        trainer = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | {MARK: mark})
    while not rows_of(run / "metrics.jsonl") and trainer.poll() is None:
        time.sleep(0.5)
    start = time.monotonic()
    while True:
        with suppress(psutil.TimeoutExpired):
            trainer.wait(every_s - (time.monotonic() - start) % every_s)
        if trainer.poll() is not None:
            break
        seen.update(trainer.children(recursive=True))
        memory.append(memory_of(trainer) / 1e9)  # just before a blow, when it has recovered from the last
        if time.monotonic() - start < until_s:
            found = victims(run, trainer)
            # A shuffled deck, so that every kind of blow falls as often.
            deck = deck or list(itertools.product(found, [signal.SIGKILL, signal.SIGSTOP]))
            role, number = deck.pop(dice.randrange(len(deck)))
            with suppress(psutil.Error, KeyError):
                dice.choice(found[role]).send_signal(number)
                blows[f"{role} {'killed' if number == signal.SIGKILL else 'frozen'}"] += 1
    if trainer.returncode:
        sys.exit(f"The run failed; see {run.with_suffix('.log')}")
    _, alive = psutil.wait_procs([*seen, *marked(mark)], timeout=30)
    rows = rows_of(run / "metrics.jsonl")
    last = rows[-1]
    # Medians of the second fifth, when all is warm, and of the last.
    fifth = max(len(memory) // 5, 1)
    early, late = statistics.median(memory[fifth : 2 * fifth]), statistics.median(memory[-fifth:])
    return {
        "env_steps": last["env_steps"],
        "steps_per_s": last["env_steps"] / last["seconds"],
        "recovered_steps_per_s": recovered_pace(rows, every_s),
        "mpjpe_mm": json.loads((run / "evaluation.json").read_text())["metrics"]["mpjpe_mm"],
        "gigabytes": [early, late],
        "left": sum(each.status() != psutil.STATUS_ZOMBIE for each in alive),
        "blows": dict(blows),
        "events": dict(Counter(event["kind"] for event in rows_of(run / "events.jsonl"))),
    }


def stop_after(minutes: float) -> list[str]:
    return ["stop.env_steps=null", f"stop.seconds={60 * minutes}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--every", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--calm-minutes", type=float)
    parser.add_argument("--experiment", nargs="+", default=["active-pose"], help="and any overrides")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    timed = [*options.experiment, *stop_after(options.minutes)]
    chaos = train(options.out / "chaos", timed, options.every, 60 * options.minutes - 5)
    print("chaos", json.dumps(chaos), flush=True)
    stop = [f"stop.env_steps={chaos['env_steps']}"]
    if options.calm_minutes:
        stop = stop_after(options.calm_minutes)
    calm = train(options.out / "calm", [*options.experiment, *stop], options.every)
    print("calm", json.dumps(calm))
    error = math.nan if options.calm_minutes else chaos["mpjpe_mm"] / calm["mpjpe_mm"] - 1
    growth = chaos["gigabytes"][1] / chaos["gigabytes"][0] - 1
    kept = chaos["steps_per_s"] / calm["steps_per_s"]
    print(f"Error {error:+.1%}, memory {growth:+.1%}, {chaos['left']} processes left, throughput {kept:.1%}")
    sys.exit(error > 0.1 or growth >= 0.05 or chaos["left"] > 0)


if __name__ == "__main__":
    main()
