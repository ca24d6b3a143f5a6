"""One simulator program, from launch to a clean end."""

import atexit
import os
import shlex
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from marl.devices.context import Context, context
from marl.errors import SimulatorError
from marl.simulators import reaper
from marl.simulators.ports import PortLease, is_listening

GRACE_S = 3.0  # between SIGTERM and SIGKILL
_running: list["Simulator"] = []


class Simulator:
    """Starts `command` and returns once the program listens on its port.

    In `command` and in the values of `env`, `{port}` becomes a free port and `{gpu}` the renderer's number
    for this runner's card. The program inherits the runner's CUDA_VISIBLE_DEVICES. Its output goes to
    `log_path`.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]] | str,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        start_timeout_s: float = 300.0,
    ) -> None:
        words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
        env = env or {}
        if not words or not any("{port}" in text for text in [*words, *env.values()]):
            raise SimulatorError(
                f"The simulator command {words} has no {{port}}, so the program cannot know where to listen. "
                'Add it, as in ["City.sh", "-cvport", "{port}"].'
            )
        self._context = here = context()
        program = _find_program(words[0])
        self._lease = PortLease()
        self.port = self._lease.port
        try:
            self._command = [program, *(_fill(word, self.port, here) for word in words[1:])]
            variables = {name: _fill(value, self.port, here) for name, value in env.items()}
            self.log_path = _new_log(here, self.port)
            with self.log_path.open("ab") as log:
                # A session of its own: one signal ends its whole tree, and Ctrl-C reaches only us.
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, **variables},
                    cwd=cwd,
                    start_new_session=True,
                )
        except OSError as error:
            self._lease.release()
            raise SimulatorError(f"Cannot start the simulator {program}: {error}.") from error
        self.pid = self._process.pid
        self._owner = os.getpid()
        _running.append(self)
        try:
            reaper.watch(self.pid)
            self._wait_until_listening(start_timeout_s)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends the program and all that it started. Safe to call again."""
        if self not in _running or os.getpid() != self._owner:
            return
        tree = self._tree()
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in tree:
                with suppress(psutil.Error):
                    process.send_signal(number)
            deadline = time.monotonic() + GRACE_S
            while any(map(_is_alive, tree)) and time.monotonic() < deadline:
                time.sleep(0.01)
            tree = [*filter(_is_alive, tree), *self._tree()]
        self._process.poll()
        reaper.forget(self.pid)
        self._lease.release()
        _running.remove(self)

    def describe(self) -> str:
        """The program's state and last output, for an error message."""
        status = self._process.poll()
        if status is None:
            state = "is running"
        elif status < 0:
            state = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        else:
            state = f"exited with status {status}"
        return f"The simulator `{shlex.join(self._command)}` {state}. {self._log_tail()}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_until_listening(self, timeout_s: float) -> None:
        start = time.monotonic()
        while not is_listening(self.port):
            status = self._process.poll()
            # A launcher script may exit 0 and leave the real program starting.
            if status is not None and (status != 0 or not self._tree()):
                raise SimulatorError(f"Port {self.port} never opened. {self.describe()}")
            waited = time.monotonic() - start
            if waited > timeout_s:
                raise SimulatorError(
                    f"Port {self.port} did not open within {timeout_s:g} s; raise start_timeout_s if the "
                    f"program is just slow. {self.describe()}"
                )
            time.sleep(min(0.03 + waited / 20, 0.5))

    def _tree(self) -> list[psutil.Process]:
        """The living members of the program's session, and their descendants outside it."""
        tree: set[psutil.Process] = set()
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid:
                    member = psutil.Process(pid)
                    tree.update([member, *member.children(recursive=True)])
        return list(filter(_is_alive, tree))

    def _log_tail(self) -> str:
        try:
            with self.log_path.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
                lines = log.read().decode(errors="replace").splitlines()[-15:]
        except OSError:
            lines = []
        return "\n  ".join([f"Its log, {self.log_path}, {'ends:' if lines else 'is empty.'}", *lines])


def simulators_of(contexts: Sequence[Context]) -> list[Simulator]:
    """The open simulators that were started under these very contexts."""
    return [each for each in _running if any(each._context is owner for owner in contexts)]


@atexit.register
def _close_all() -> None:
    for simulator in list(_running):
        simulator.close()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _find_program(name: str) -> str:
    # Scripts installed beside this Python count, whether or not its venv is activated.
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts"), os.curdir])
    name = os.path.expanduser(name)
    if found := shutil.which(name, path=search):
        return os.path.abspath(found)
    if os.path.isfile(name):
        raise SimulatorError(f"The simulator {name} is not executable. Run: chmod +x {shlex.quote(name)}")
    raise SimulatorError(f"Found no simulator {name!r}, on PATH or from the folder {os.getcwd()}.")


def _fill(text: str, port: int, here: Context) -> str:
    if "{gpu}" in text and here.render_gpu is None:
        raise SimulatorError(
            f"The simulator command asks for a GPU in {text!r}, but runner {here.runner_index} holds none. "
            "Set num_gpus_per_env_runner, or leave that argument out when marl.context().render_gpu is None."
        )
    return text.replace("{port}", str(port)).replace("{gpu}", str(here.render_gpu))


def _new_log(here: Context, port: int) -> Path:
    if here.log_dir is None:
        handle, name = tempfile.mkstemp(prefix=f"marl-simulator-{port}-", suffix=".log")
        os.close(handle)
        return Path(name)
    here.log_dir.mkdir(parents=True, exist_ok=True)
    role = "evaluation" if here.evaluation else "runner"
    return here.log_dir / f"simulator-{role}{here.runner_index}-env{here.env_index}-{port}.log"
