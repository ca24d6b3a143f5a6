"""How a command ends: one message, and an exit status that scripts can rely on."""

import atexit
import faulthandler
import os
import signal
import stat
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import typer

from marl.errors import ConfigError, MarlError
from marl.schema.secrets import scrubbed

FAILED, REFUSED, INTERRUPTED = 1, 2, 130
THREADS_GRACE_S = 5
_hung_up = threading.Lock()


@contextmanager
def exit_status(unwrapped: bool = False, logged: bool = False) -> Iterator[None]:
    """Turns an error into a message and an exit status.

    With `unwrapped`, a failure is re-raised, so that Python prints its full traceback. With `logged`, the
    command has saved the traceback to a file, so only the message is printed.
    """
    # Treat a job scheduler's SIGTERM as Ctrl-C. Also restore SIGINT, which shells ignore in background jobs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP; respect that
        signal.signal(signal.SIGHUP, _hang_up)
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
            sys.excepthook = lambda kind, error, trace: _print_traceback(error)
            raise
        if not isinstance(error, MarlError) and not logged:
            _print_traceback(error)
        print(f"Failed: {_summary(error)}", file=sys.stderr)
        raise typer.Exit(FAILED) from None


def _hang_up(number: int, frame: object) -> None:
    """Treats SIGHUP as Ctrl-C, once (shells send it twice), and stops writing to the closed terminal."""
    if not _hung_up.acquire(blocking=False):  # the second signal may interrupt this very handler
        return
    for stream in (1, 2):
        if stat.S_ISCHR(os.fstat(stream).st_mode) or stat.S_ISFIFO(os.fstat(stream).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    signal.raise_signal(signal.SIGINT)


def end_despite_threads(status: int) -> None:
    """Forces the process to exit after a grace period, if an env's thread is keeping it alive."""

    def end() -> None:
        if any(not each.daemon and each is not threading.main_thread() for each in threading.enumerate()):
            atexit._run_exitfuncs()
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            os._exit(status)

    timer = threading.Timer(THREADS_GRACE_S, end)
    timer.daemon = True
    timer.start()


@contextmanager
def logging_crashes(file: Path) -> Iterator[None]:
    """Dumps every thread's stack to `file` and to stderr if native code crashes the process."""
    # faulthandler writes to only one file descriptor, hence `tee`.
    with subprocess.Popen(
        ["tee", "-a", file], stdin=subprocess.PIPE, stdout=2, start_new_session=True
    ) as tee:
        assert tee.stdin is not None
        faulthandler.enable(tee.stdin)
        try:
            yield
        finally:
            faulthandler.enable(2)
            tee.kill()  # a forked child may hold its input open


def _print_traceback(error: BaseException) -> None:
    print(scrubbed("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _summary(error: BaseException) -> str:
    if isinstance(error, MarlError):
        return scrubbed("\n".join([str(error), *getattr(error, "__notes__", [])]))
    return scrubbed("".join(traceback.format_exception_only(error)).strip())


@contextmanager
def own_stdout() -> Iterator[TextIO]:
    """Yields the real stdout, and sends all other output to stderr until exit, since Ray keeps printing."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as private:
        os.dup2(2, 1)
        yield private
