"""Arguments that several commands take."""

import os
from pathlib import Path
from typing import Annotated

import typer


def with_local(overrides: list[str] | None, local: bool) -> list[str]:
    """The command's overrides, plus `local=true` if --local was given."""
    given = overrides or []
    return [*given, "local=true"] if local else given


def _each_once(overrides: list[str] | None) -> list[str] | None:
    if overrides:
        from marl.config.old_keys import counterpart  # slow to load

        keys = [counterpart(each.partition("=")[0].strip()) for each in overrides]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise typer.BadParameter(f"{twice[0]!r} is given twice. Keep one.")
    return overrides or []  # typer 0.16 fails on None


def _show_ray(verbose: bool) -> None:
    if verbose:
        os.environ["MARL_VERBOSE"] = "1"


Source = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="A preset's name, or a YAML, JSON or TOML file.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Trained = Annotated[
    Path,
    typer.Argument(metavar="RUN", help="A run folder, a checkpoint, or a preset that ships with a policy."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Setting overrides, such as env_config.cameras=4.", callback=_each_once
    ),
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Ray's own messages too.", callback=_show_ray)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Local = Annotated[
    bool, typer.Option("--local", help="Run in one process with no Ray cluster, for debugging.")
]
