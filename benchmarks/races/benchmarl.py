"""Against BenchMARL, on VMAS's spread. Batch sizes and updates per sample are BenchMARL's defaults."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from races.track import Contender, Race, Turn, at_its_best, training

PYTHON: list[Path] = []
VENV = Path("runs/benchmarks/benchmarl-venv")
# A third of its 6,000 steps a round, to keep turns short. Its 1,000 Q updates a round shrink with them.
SHARED = {"envs": 10, "steps": 2000, "epochs": 45, "minibatch": 400, "updates": 333, "replayed": 128}


def python() -> Path:
    if not PYTHON and not (VENV / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        torch = f"torch=={version('torch').partition('+')[0]}"
        for wanted in ([torch], [torch, "benchmarl==1.5.2", f"vmas=={version('vmas')}"]):
            subprocess.run([VENV / "bin/python", "-m", "pip", "install", "--quiet", *wanted], check=True)
        (VENV / "ready").touch()
    return (PYTHON[0] if PYTHON else VENV / "bin/python").absolute()


def theirs(algorithm: str) -> Contender:
    @contextmanager
    def contender() -> Iterator[Turn]:
        # Isolated, or this file would be imported in the package's place.
        command = [
            python(),
            "-I",
            Path(__file__).with_name("benchmarl_side.py"),
            algorithm,
            json.dumps(SHARED),
        ]
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryDirectory() as folder,
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, cwd=folder) as peer,
        ):

            def turn(threads: int) -> float:
                assert peer.stdin and peer.stdout
                print(threads, file=peer.stdin, flush=True)
                for line in peer.stdout:
                    if line.startswith("rate "):
                        return float(line.split()[1])
                log.seek(0)
                raise SystemExit(f"BenchMARL failed:\n{log.read()[-3000:]}")

            yield at_its_best(lambda threads: lambda: turn(threads))

    return contender


COMMON = {
    "env": "vmas",
    "env_config": {"scenario": "simple_spread", "n_agents": 3, "max_steps": 100},
    "num_envs_per_env_runner": SHARED["envs"],
    "rollout_fragment_length": SHARED["steps"] // SHARED["envs"],
}
MAPPO = {"num_epochs": SHARED["epochs"], "minibatch_size": SHARED["minibatch"]}
QMIX = {
    "train_batch_size_per_learner": SHARED["replayed"],
    "training_intensity": SHARED["updates"] * SHARED["replayed"] / SHARED["steps"],
    "target_network_update_freq": 0,  # after every update, as BenchMARL does
    "tau": 0.005,
}
RACES = [
    Race(f"vmas-{name}{suffix}", training(name, **COMMON, **own, **placed), theirs(name), 2.5)
    for name, own in (("qmix", QMIX), ("mappo", MAPPO))
    for suffix, placed in (("", {}), ("-overlap", {"num_env_runners": 1, "max_weights_lag": 1}))
]
