"""A peer that runs in a venv of its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

PYTHONS: dict[str, Path] = {}  # by peer, where the command line gives one


def python_of(name: str, installs: Sequence[Sequence[str]]) -> Path:
    venv = Path(f"runs/benchmarks/{name}-venv")
    if name not in PYTHONS and not (venv / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        for wanted in installs:
            subprocess.run([venv / "bin/python", "-m", "pip", "install", "--quiet", *wanted], check=True)
        (venv / "ready").touch()
    return PYTHONS.get(name, venv / "bin/python").absolute()


@contextmanager
def peer(
    name: str, installs: Sequence[Sequence[str]], shared: object, *arguments: str
) -> Iterator[Callable[[int], float]]:
    """Starts NAME_side.py. The function takes a number of threads, and returns the rate of one turn."""
    # Isolated, or this folder's files would be imported in the packages' places.
    script, pipe = Path(__file__).with_name(f"{name}_side.py"), subprocess.PIPE
    command = [python_of(name, installs), "-I", script, *arguments, json.dumps(shared)]
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, cwd=folder) as process,
    ):

        def turn(threads: int) -> float:
            assert process.stdin and process.stdout
            print(threads, file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith("rate "):
                    return float(line.split()[1])
            log.seek(0)
            raise SystemExit(f"{name} failed:\n{log.read()[-3000:]}")

        yield turn
