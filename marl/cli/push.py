from pathlib import Path
from typing import Annotated

import typer

from marl.cli.arguments import Run
from marl.cli.exits import exit_status


def push(
    run: Run,
    weights: Annotated[Path, typer.Argument(metavar="WEIGHTS", help="A safetensors file or a state dict.")],
    model: Annotated[
        str | None, typer.Option(help="Which model, if several match: part of its class or file name.")
    ] = None,
    keep_replay: Annotated[
        bool, typer.Option("--keep-replay", help="Keep the replay data made with the old weights.")
    ] = False,
) -> None:
    """Load new weights into a running job's vision model."""
    from marl.runs.pushing import request_push

    with exit_status():
        name = request_push(run.expanduser(), weights.expanduser(), model, keep_replay)
        print(f"{name} has the new weights.")
