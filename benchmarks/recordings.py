"""What recordings are worth, and what they cost. doom_team.py and drones.py also learn from recordings.

    python benchmarks/recordings.py [PART ...] [--seeds 1 2 3] [--out runs/recordings]

The parts are:
  from_mappo  offline QMIX beside cloning, both from all the steps of a MAPPO run on foraging
  from_qmix   the same from a QMIX run, more of whose steps are poor play
  size        the size of doom-team's frames at 84 x 84, recorded and raw
  speed       the throughput of training on those frames, with and without `output`
  scale       the time and the peak memory of cloning a recording, and ten times as much

The same command goes on where it stopped, except that `speed` and `scale` measure anew.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from gymnasium import spaces
from kept_runs import MARL, KeptRun, recorded, trained
from parts import run_parts
from scipy.stats import sem

from marl.config.experiment import load_experiment
from marl.envs.doom_team import DoomTeam
from marl.experiments.launching import running
from marl.recordings.folder import Recording
from marl.training.trainer import Trainer

FORAGING = "foraging-mappo"
OFFLINE_QMIX = ["algorithm=qmix", "offline=true"]
LEARNERS = {"bc": ["algorithm=bc"], "qmix": OFFLINE_QMIX, "qmix-short-horizon": [*OFFLINE_QMIX, "gamma=0.9"]}
SIDE, TURNS = 84, 16
FRAMES = ["env=recordings:SmallFrames", f"import_folders=[{Path(__file__).parent}]", "perception=none"]


class SmallFrames(DoomTeam):
    """doom-team, whose players see smaller frames."""

    def observation_space(self, agent: str) -> spaces.Box:
        return spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)

    def _observe(self, agents: Any) -> dict[str, np.ndarray]:
        frames = super()._observe(agents).items()
        return {agent: cv2.resize(each, (SIDE, SIDE), interpolation=cv2.INTER_AREA) for agent, each in frames}


def from_mappo(out: Path, seed: int) -> str:
    return offline_beside_cloning([], out / "from-mappo", seed)


def from_qmix(out: Path, seed: int) -> str:
    return offline_beside_cloning(["algorithm=qmix", "stop.env_steps=600000"], out / "from-qmix", seed)


def offline_beside_cloning(player: list[str], out: Path, seed: int) -> str:
    # The MAPPO preset has the default learner, so it also serves the other algorithms.
    played = trained(FORAGING, [*player, f"output={out}/steps-{seed}"], seed, out / "recorded")
    found = [f"the recorded run {played.scores['episode_return']:.3f}"]
    for name, overrides in LEARNERS.items():
        run = trained(FORAGING, [*overrides, f"input={played.path}", "input_updates=10000"], seed, out / name)
        greedy, sampling = (final_return(run, explore) for explore in ("false", "true"))
        found.append(f"{name} {greedy:.3f} greedy and {sampling:.3f} sampling")
    return "; ".join(found)


def final_return(run: KeptRun, explore: str) -> float:
    words = "eval", str(run.path), f"evaluation_config.explore={explore}", "--episodes=500", "--json"
    return json.loads(subprocess.run([*MARL, *words], check=True, stdout=subprocess.PIPE).stdout)[
        "episode_return"
    ]


def size(out: Path, seed: int) -> str:
    folder = recorded(
        "doom-team", [*FRAMES, "num_env_runners=0", f"seed={seed}"], "random", 5, out / "frames"
    )
    raw = sum(int(each["present"].sum()) for each in Recording(folder).episodes()) * SIDE * SIDE * 3
    stored = sum(file.stat().st_size for file in folder.iterdir())
    return f"{stored / 1e6:.1f} MB for {raw / 1e6:.1f} MB of frames, {stored / raw:.0%}"


def speed(out: Path, seed: int) -> str:
    # Two runs take turns, since a machine's speed drifts by more than recording costs.
    shared = [
        *FRAMES,
        f"seed={seed}",
        "num_cpus_per_env_runner=0.5",
        "min_sample_timesteps_per_iteration=512",
    ]
    with ExitStack() as stack:
        folder, trainers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name, overrides in {"plain": [], "recorded": [f"output={folder}/steps"]}.items():
            (folder / name).mkdir()
            experiment = load_experiment("doom-team-mappo", shared + overrides)
            trainers.append(stack.enter_context(running(experiment, folder / name)))
        _, *turns = ([steps_per_second(each) for each in trainers] for _ in range(TURNS + 1))  # one warms up
    changes = [beside / without - 1 for without, beside in turns]
    return (
        f"{np.mean(turns, 0)[0]:.0f} steps/s, and {np.mean(changes):+.1%} ± {sem(changes):.1%} with `output`"
    )


def steps_per_second(trainer: Trainer) -> float:
    start, steps = time.monotonic(), trainer.env_steps
    trainer.train()
    return (trainer.env_steps - steps) / (time.monotonic() - start)


def cost_of_training(*words: str) -> str:
    """The seconds and the peak memory of a run in one process."""
    with tempfile.TemporaryDirectory() as folder:
        start, command = time.monotonic(), [*MARL, "train", *words, "--out", f"{folder}/run"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"Failed: marl train {' '.join(words)}")
    return f"{time.monotonic() - start:.1f} s and {usage.ru_maxrss / 1024:.0f} MB"


def scale(out: Path, seed: int) -> str:
    overrides = [f"seed={seed}", "env_config={cues: 500, steps: 100}", "num_envs_per_env_runner=8"]
    cloning = "algorithm=bc", "input_updates=10", "final_evaluation_episodes=0", "evaluation_interval=null"
    found = []
    for episodes in (200, 2000):
        demos = recorded("cue-matching", overrides, "random", episodes, out / "cues")
        cost = cost_of_training("cue-matching", *overrides, *cloning, f"input={demos}")
        found.append(f"{episodes * 100:,} steps: {cost}")
    return "; ".join(found)


if __name__ == "__main__":
    parts = from_mappo, from_qmix, size, speed, scale
    run_parts(__doc__, {part.__name__: part for part in parts}, "runs/recordings")
