from pathlib import Path
from typing import Annotated

import typer

from marl.cli.arguments import Trained
from marl.cli.exits import exit_status

OUT = Path("policy.onnx")


def export(
    run: Trained,
    out: Annotated[Path, typer.Option(metavar="FILE", help="An .onnx or .pt2 (torch.export) file.")] = OUT,
    encoder: Annotated[
        str | None,
        typer.Option(metavar="MODULE:CALLABLE", help="The custom encoder that the run used, if any."),
    ] = None,
    actor: Annotated[
        str | None,
        typer.Option(metavar="MODULE:CLASS", help="The custom policy class that the run used, if any."),
    ] = None,
    perception: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="The run's vision model, if it has moved or is another user's code."
        ),
    ] = None,
) -> None:
    """Export a trained policy to a file that runs without marl."""
    from marl.experiments.exporting import export_policy

    with exit_status():
        about = export_policy(run, out.expanduser(), encoder, actor, perception)
    print(f"Wrote {out}, for the agents {', '.join(agent['name'] for agent in about['agents'])}.")
    for side in ("inputs", "outputs"):
        print(f"{side.capitalize()}:", "; ".join(f"{name} {kind}" for name, kind in about[side].items()))
