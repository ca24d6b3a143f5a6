import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from marl.cli.arguments import Local, Overrides, Verbose, with_local
from marl.cli.exits import exit_status
from marl.errors import MarlError

EVERY_S = 5  # seconds between progress lines


def record(
    source: Annotated[
        str, typer.Argument(metavar="RUN", help="A run folder or a checkpoint. With --script, an experiment.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The new recording.")],
    overrides: Overrides = None,
    episodes: Annotated[int, typer.Option(min=1, help="The episodes to record.")] = 100,
    script: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:CALLABLE", help="A script that plays in the policy's place, or `random`."
        ),
    ] = None,
    local: Local = False,
    verbose: Verbose = False,
) -> None:
    """Record episodes of a trained policy, a script or random play, for `input`."""
    from marl.experiments import recording

    shown_at = time.monotonic()

    def show(played: Sequence[Any]) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= EVERY_S:
            shown_at = time.monotonic()
            print(f"{len(played):,} of {episodes:,} episodes", flush=True)

    with exit_status(unwrapped=local):
        played = recording.record(source, with_local(overrides, local), episodes, out, script, show)
        if played:
            mean = sum(each.team_return for each in played) / len(played)
            steps = sum(map(len, played))
            print(f"Recorded {len(played):,} episodes and {steps:,} steps in {out}. Mean return: {mean:.4g}")
        if failed := episodes - len(played):
            raise MarlError(f"{failed:,} of the {episodes:,} episodes failed, and were left out.")
