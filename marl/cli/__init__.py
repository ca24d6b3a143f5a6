"""The `marl` command. Each command imports what it needs only when it runs, so that --help is quick."""

import faulthandler
import sys

import typer

from marl import activity
from marl.cli.check import check, check_gpu
from marl.cli.eval import evaluate
from marl.cli.exits import FAILED, end_despite_threads
from marl.cli.export import export
from marl.cli.plan import list_presets, plan
from marl.cli.push import push
from marl.cli.record import record
from marl.cli.report import report
from marl.cli.resume import resume
from marl.cli.sweep import sweep
from marl.cli.train import train

app = typer.Typer(
    help="Multi-agent reinforcement learning on simulators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
RENAMED = {evaluate: "eval", list_presets: "list"}  # `eval` and `list` are Python builtins
for command in (
    train,
    sweep,
    resume,
    push,
    plan,
    check,
    check_gpu,
    evaluate,
    record,
    report,
    export,
    list_presets,
):
    app.command(RENAMED.get(command))(command)


def main() -> None:
    """Runs the `marl` command."""
    arguments, sys.argv[1:], status = sys.argv[1:], [], FAILED  # an env may parse the command line too
    faulthandler.enable(2)
    try:
        # The other commands print a result, which a script may read.
        with activity.announcing(
            "stdout" if arguments[:1] in (["train"], ["resume"], ["sweep"]) else "stderr"
        ):
            app(arguments, prog_name="marl")
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(bool(error.code))
        raise
    finally:
        end_despite_threads(status)
