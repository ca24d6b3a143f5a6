"""How a command ends: one message, and an exit status that scripts can rely on."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import typer

from marl.errors import ConfigError, MarlError

FAILED, REFUSED, INTERRUPTED = 1, 2, 130


@contextmanager
def exit_status(unwrapped: bool = False, logged: bool = False) -> Iterator[None]:
    """Turns an error into a message and an exit status.

    With `unwrapped`, a failure goes on to Python itself, which prints its whole traceback.
    `logged` says that the command keeps the traceback in a file, so the screen needs only the message.
    """
    # A scheduler's stop is a Ctrl-C. A shell starts background jobs deaf to SIGINT, and so to `kill -INT`.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except ConfigError as error:
        print(f"Error: {_summary(error)}", file=sys.stderr)
        raise typer.Exit(REFUSED) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if unwrapped:
            raise
        if not isinstance(error, MarlError) and not logged:
            traceback.print_exception(error)
        print(f"Failed: {_summary(error)}", file=sys.stderr)
        raise typer.Exit(FAILED) from None


def _summary(error: BaseException) -> str:
    if isinstance(error, MarlError):
        return "\n".join([str(error), *getattr(error, "__notes__", [])])
    return "".join(traceback.format_exception_only(error)).strip()


@contextmanager
def own_stdout() -> Iterator[TextIO]:
    """A private standard output. All else goes to standard error for good: Ray relays prints until exit."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as private:
        os.dup2(2, 1)
        yield private
