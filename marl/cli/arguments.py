"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Source = Annotated[str, typer.Argument(metavar="EXPERIMENT", help="A preset's name, or a YAML file.")]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, as in env_config.cameras=4."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Local = Annotated[
    bool, typer.Option("--local", help="Run in one process with no Ray cluster, for debugging.")
]
