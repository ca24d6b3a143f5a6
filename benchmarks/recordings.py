"""What recordings are worth, and what they cost.

    python benchmarks/recordings.py PART OUT [SEED ...]

PART is one of:
  doom      QMIX on doom-team, from nothing, and in a fifth of the env steps from a MAPPO run's recording
  drones    examples/drones.yaml, cloned from 50 of its expert's episodes. It needs PyFlyt
  foraging  offline QMIX beside cloning, both from all the steps of a MAPPO run
  size      the size of doom-team's frames at 84 x 84, recorded and raw
  speed     the throughput of training on those frames, with and without `output`
  scale     the time and the peak memory of cloning a recording, and ten times as much

A run or a recording that OUT already holds is not made again.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from gymnasium import spaces

HERE = Path(__file__).parent
DRONES = HERE.parent / "examples/drones.yaml"
SIDE = 84
FRAMES = ("env=recordings:doom_frames", f"import_folders=[{HERE}]", "num_env_runners=0", "perception=none")


def doom_frames(config=None):
    """doom-team, whose players see smaller frames."""
    from marl.envs.doom_team import DoomTeam

    class DoomFrames(DoomTeam):
        def observation_space(self, agent):
            return spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)

        def _observe(self, agents):
            frames = super()._observe(agents).items()
            return {a: cv2.resize(each, (SIDE, SIDE), interpolation=cv2.INTER_AREA) for a, each in frames}

    return DoomFrames(frames=True)


def marl(*words):
    """Runs a command, and returns its seconds and its peak memory in MB."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "marl", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: marl {' '.join(map(str, words))}")
    return time.monotonic() - start, usage.ru_maxrss / 1024


def made(folder, *words):
    if not folder.exists():
        marl(*words, "--out", folder)
    return folder


def last_row(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def scores(run):
    return json.loads((run / "evaluation.json").read_text())


def result(run):
    return f"{scores(run)['episode_return']:.3f} after {last_row(run)['env_steps']:,} env steps"


def doom(out, seed):
    common, steps = (
        (f"seed={seed}", "final_evaluation_episodes=50", "stop.seconds=null"),
        out / f"steps-{seed}",
    )
    made(out / f"mappo-{seed}", "train", "doom-team-mappo", *common, f"output={steps}")
    usual = made(out / f"qmix-{seed}", "train", "doom-team", *common)
    given = f"input={steps}", "stop.env_steps=12000", "epsilon=[[0, 0.2], [4000, 0.05]]"
    helped = made(out / f"qmix-given-{seed}", "train", "doom-team", *common, *given)
    return f"QMIX {result(usual)}; with the recording {result(helped)}"


def drones(out, seed):
    from drones import expert_return  # the benchmark beside this one

    script = "--script", "drones:expert", "--episodes", 50
    demos = made(out / f"demos-{seed}", "record", DRONES, f"seed={seed}", "num_env_runners=0", *script)
    cloning = "algorithm=bc", f"input={demos}", "num_env_runners=0", "final_evaluation_episodes=50"
    run = made(out / f"clone-{seed}", "train", DRONES, f"seed={seed}", *cloning)
    expert = expert_return([episode["seed"] for episode in scores(run)["by_episode"]])
    return f"{result(run)}, {scores(run)['episode_return'] / expert:.0%} of the expert's {expert:.3f}"


def foraging(out, seed):
    run = made(out / f"mappo-{seed}", "train", "foraging-mappo", f"seed={seed}", f"output={out}/steps-{seed}")
    given = f"seed={seed}", f"input={run}", "input_updates=10000"
    clone = made(out / f"bc-{seed}", "train", "foraging-qmix", "algorithm=bc", *given)
    offline = made(out / f"qmix-{seed}", "train", "foraging-qmix", "offline=true", *given)
    return f"MAPPO {result(run)}; cloning {result(clone)}; offline QMIX {result(offline)}"


def size(out, seed):
    from marl.recordings.folder import Recording

    words = "doom-team", *FRAMES, f"seed={seed}", "--script", "random", "--episodes", 5
    folder = made(out / f"frames-{seed}", "record", *words)
    raw = sum(int(each["present"].sum()) for each in Recording(folder).episodes()) * SIDE * SIDE * 3
    stored = sum(file.stat().st_size for file in folder.iterdir())
    return f"{stored / 1e6:.1f} MB for {raw / 1e6:.1f} MB of frames, {stored / raw:.0%}"


def speed(out, seed):
    words = "train", "doom-team-mappo", *FRAMES, f"seed={seed}", "stop.env_steps=5000"
    words += ("final_evaluation_episodes=0",)
    plain = last_row(made(out / f"plain-{seed}", *words))
    recorded = last_row(made(out / f"recorded-{seed}", *words, f"output={out}/kept-{seed}"))
    without, beside = (row["env_steps"] / row["seconds"] for row in (plain, recorded))
    return f"{without:.0f} steps/s without `output` and {beside:.0f} with it, {beside / without - 1:+.1%}"


def scale(out, seed):
    words = "cue-matching", f"seed={seed}", "env_config={cues: 500, steps: 100}", "num_envs_per_env_runner=8"
    found = []
    for episodes in (200, 2000):
        demos = made(
            out / f"cues-{episodes}-{seed}", "record", *words, "--script=random", "--episodes", episodes
        )
        cloning = "algorithm=bc", f"input={demos}", "input_updates=10", "final_evaluation_episodes=0"
        run = out / f"scale-{time.time_ns()}"
        seconds, megabytes = marl("train", *words, *cloning, "evaluation_interval=null", "--out", run)
        found.append(f"{episodes * 100:,} steps: {seconds:.1f} s and {megabytes:.0f} MB")
    return "; ".join(found)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (doom, drones, foraging, size, speed, scale)}
    if len(sys.argv) < 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    for seed in map(int, sys.argv[3:] or (1, 2, 3)):
        print(f"Seed {seed}: {parts[sys.argv[1]](Path(sys.argv[2]).absolute(), seed)}", flush=True)
