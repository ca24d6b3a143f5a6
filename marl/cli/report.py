from pathlib import Path
from typing import Annotated

import typer

from marl.cli.exits import exit_status


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="RUN_OR_FOLDER...", help="Run folders, or folders of runs.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The HTML file to write. PDFs and CSVs go next to it.")
    ] = Path("report.html"),
) -> None:
    """Compare runs on one HTML page. Also saves the figures as PDF and the numbers as CSV."""
    from marl.reports.writing import write_report

    with exit_status():
        count, extras = write_report(folders, out)
    runs = f"{count} runs" if count > 1 else f"{count} run"
    print(f"Wrote {out}, covering {runs}. The PDF figures and CSV tables are in {extras}.")
