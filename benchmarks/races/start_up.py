"""How long a user waits before anything happens."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from races.track import Contender, Race, Turn

# Both sides leave without Python's slow shutdown.
SCENE = """
import os
from marl.envs.games import CueMatching

class Scene(CueMatching):
    def step(self, actions):
        os._exit(0)
"""


def command(*arguments: str) -> Contender:
    @contextmanager
    def contender() -> Iterator[Turn]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "scene.py").write_text(SCENE)
            Path(folder, "scene.yaml").write_text("algorithm: qmix\nenv: scene:Scene\n")

            def turn() -> float:
                start = time.perf_counter()
                subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
                return time.perf_counter() - start

            yield turn

    return contender


RACES = [
    Race("help", command("-m", "marl", "--help"), lambda: nullcontext(lambda: 0.5), 1, "s", at_most=True),
    Race(
        "first-step",
        command("-m", "marl", "train", "scene.yaml", "--local"),
        command("-c", "import os, ray.rllib; os._exit(0)"),
        1.5,
        "s",
        at_most=True,
    ),
]
