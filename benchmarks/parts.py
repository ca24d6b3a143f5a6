"""The command line of a benchmark that has several parts, each of which is run on several seeds."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

Part = Callable[[Path, int], str]  # takes the output folder and a seed, and returns what it measured


def run_parts(description: str | None, parts: dict[str, Part], out: str) -> None:
    """Runs the parts that the command line names, and prints a line for each part and seed."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help="default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--out", type=Path, default=Path(out))
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"there is no part named {', '.join(unknown)}. Choose from {', '.join(parts)}")
    for name, seed in itertools.product(given.parts, given.seeds):
        print(f"{name}, seed {seed}: {parts[name](given.out.absolute(), seed)}", flush=True)
