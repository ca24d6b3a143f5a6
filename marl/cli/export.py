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
    engine: Annotated[
        str | None,
        typer.Option(metavar="godot|unity", help="Write one agent's policy as this game engine loads it."),
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="With --engine: which agent.")] = None,
) -> None:
    """Export a trained policy to a file that runs without marl."""
    from marl.errors import ConfigError
    from marl.experiments.exports.engines import export_for_engine
    from marl.experiments.exports.team import export_policy

    with exit_status():
        if engine is not None and perception is not None:
            raise ConfigError("An engine's file holds no vision model. Leave out --perception, or --engine.")
        if engine is not None:
            name, inputs, outputs = export_for_engine(run, out, engine, agent, encoder, actor)
            print(f"Wrote {out}, for {name}.\nInputs: {', '.join(inputs)}\nOutputs: {', '.join(outputs)}")
            return
        if agent is not None:
            raise ConfigError("--agent needs --engine. Without one, the file holds the whole team.")
        about = export_policy(run, out, encoder, actor, perception)
    print(f"Wrote {out}, for the agents {', '.join(agent['name'] for agent in about['agents'])}.")
    for side in ("inputs", "outputs"):
        print(f"{side.capitalize()}:", "; ".join(f"{name} {kind}" for name, kind in about[side].items()))
