"""Runs a simulator program, and makes sure that it and its child processes are stopped afterwards."""

import atexit
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path

from marl.devices.context import Context, context
from marl.errors import SimulatorError
from marl.processes import events, reaper_client, watchdog
from marl.processes.process_tree import ProcessTree
from marl.simulators.display import VirtualDisplay
from marl.simulators.exposure import keep_to_loopback
from marl.simulators.ini import port_in
from marl.simulators.ports import Launch, PortLease, is_listening, launches, listener_on, next_caller
from marl.simulators.unix_sockets import delete_stale, likely_files, unix_sockets

_running: list["Simulator"] = []


class NeverDialled(SimulatorError):
    """A program kept running, and did not connect. At the start of a run, it is not tried again."""


class Simulator(AbstractContextManager["Simulator"]):
    """Starts a simulator program, and returns once it listens on its port, or has connected to it.

    The program inherits the runner's CUDA_VISIBLE_DEVICES. Use it as a context manager, or call `close`.

    Args:
        command: The command line. `{port}` is replaced with a free port, and `{gpu}` with the renderer's
            index for this runner's GPU.
        env: Extra environment variables. Their values may also use `{port}` and `{gpu}`.
        cwd: The program's working directory.
        ini: The `unrealcv.ini` of a build that reads its port from that file. It is restored afterwards.
        start_timeout_s: How long to wait for the port to open, and again for the greeting and first reply.
        env_index: In a BatchedEnv, the index within its runner of the env that this serves. It names the log.
        open_port: Leave the port reachable from other machines. By default it is restricted to loopback.
        dials_in: The program is the client. marl listens on `{port}`, on loopback, for its one connection.
        display: The program needs an X display. Unless DISPLAY is set, it gets a virtual one, from Xvfb.

    Attributes:
        port: The port that the program listens on, or connects to.
        connection: With `dials_in`, the socket to the program. `close` closes it.
        pid: The program's process id.
        log_path: The file that receives its output.

    Raises:
        SimulatorError: The program cannot be started, exits, or does not open its port in time.
    """

    connection: socket.socket

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]] | str,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        ini: str | os.PathLike[str] | None = None,
        start_timeout_s: float = 300.0,
        env_index: int | None = None,
        open_port: bool = False,
        dials_in: bool = False,
        display: bool = False,
    ) -> None:
        words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
        env = env or {}
        if not words or not (ini or any("{port}" in text for text in [*words, *env.values()])):
            raise SimulatorError(
                f"The simulator command {words} has no {{port}}, so the program cannot know its port. "
                'Add it, as in ["City.sh", "-cvport", "{port}"], or pass ini="unrealcv.ini".'
            )
        if dials_in and open_port:
            raise SimulatorError("A program that dials in is heard only on loopback. Leave out open_port.")
        self._context = here = context()
        self._dials_in, self._held = dials_in, ExitStack()
        self._env_index = here.env_index if env_index is None else env_index
        program = _find_program(words[0])
        self._lease, self._tree, self._killed = PortLease(for_ini=bool(ini)), ProcessTree(), False
        self.port, self._owner = self._lease.port, os.getpid()
        # Guess these too: the kernel does not list a socket file that a crashed or exiting program leaves.
        self._socket_files = likely_files(self.port, [program, ini] if ini else [program])
        try:
            self._command = [program, *(_fill(word, self.port, here) for word in words[1:])]
            variables = {name: _fill(value, self.port, here) for name, value in env.items()}
            with port_in(Path(ini).expanduser(), self.port) if ini else nullcontext():
                try:
                    if dials_in:
                        self._listen()
                    self._launch(variables, cwd, display)
                    self._wait_for_port(start_timeout_s)
                    if not (open_port or dials_in):
                        self._keep_to_loopback()
                except BaseException:
                    self.close()  # before the ini is restored, since the plugin rewrites it at start-up
                    raise
            launches[self.port] = Launch(start_timeout_s, lambda: self._killed or self.ended())
        except BaseException as error:
            self.close()
            self._held.close()
            self._lease.release()
            reaper_client.forget(self._tree)
            if isinstance(error, OSError | UnicodeError):
                raise SimulatorError(f"Cannot start the simulator {program}: {error}.") from error
            raise

    def close(self) -> None:
        """Stops the program and every process that it started. Safe to call again."""
        if self not in _running or os.getpid() != self._owner:
            return
        launches.pop(self.port, None)
        self._note_socket_files()
        self._tree.end()
        self._process.poll()
        self._held.close()
        delete_stale(self.port, self._socket_files)
        reaper_client.forget(self._tree)
        self._lease.release()
        with suppress(ValueError):  # another thread was first
            _running.remove(self)

    def kill(self) -> None:
        """Kills the program and its child processes at once. Use it when the program has frozen."""
        self._killed = self._process.poll() is None
        self._note_socket_files()
        self._tree.end(gently=False)

    def ended(self) -> bool:
        """Whether the program has exited by itself, as opposed to through `kill`."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.05)  # its sockets close just before its exit can be seen
        status = self._process.returncode
        # A launcher script may exit 0 and leave the real program running.
        return status is not None and not self._killed and (status != 0 or not self._tree.members())

    def status(self, name: str = "The simulator") -> str:
        """A sentence that says whether the program is running, or how it exited."""
        status = self._process.poll()
        if status is None or self._killed:
            return f"{name} was still running."
        if status < 0:
            return f"{name} was killed by signal {-status} ({signal.strsignal(-status)})."
        return f"{name} exited with status {status}."

    def describe(self) -> str:
        """The program's state and last output, for an error message."""
        return f"{self.status(f'The simulator `{shlex.join(self._command)}`')} {self._log_tail()}"

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _listen(self) -> None:
        """Opens the port for a program that dials in."""
        self._listener = self._held.enter_context(listener_on(self.port))

    def _has_dialled(self, wait_s: float) -> bool:
        """Whether the program connects within this time."""
        if connection := next_caller(self._listener, wait_s):
            self.connection = self._held.enter_context(connection)
        return connection is not None

    def _launch(self, variables: dict[str, str], cwd: str | os.PathLike[str] | None, display: bool) -> None:
        self.log_path = _new_log(self._context, self._env_index, self.port)
        if display and not variables.get("DISPLAY", os.environ.get("DISPLAY")):
            variables |= self._held.enter_context(closing(VirtualDisplay(self.log_path))).variables
        reaper_client.watch(self._tree)
        with self.log_path.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **variables, self._tree.mark: "1"},
                cwd=cwd,
                start_new_session=True,  # so that Ctrl-C reaches only us
            )
        self.pid = self._process.pid
        _running.append(self)
        self._tree.adopt(self.pid)
        reaper_client.watch(self._tree)

    def _wait_for_port(self, timeout_s: float) -> None:
        start, pause_s = time.monotonic(), 0.0
        late = (
            f"Nothing connected to port {self.port}" if self._dials_in else f"Port {self.port} did not open"
        )
        while not (self._has_dialled(pause_s) if self._dials_in else self._is_listening(pause_s)):
            watchdog.progress()  # for an env that relaunches in `reset`
            if self._killed or (self._process.poll() is not None and self.ended()):
                never = late if self._dials_in else f"Port {self.port} never opened"
                raise SimulatorError(f"{never}. {self.describe()}")
            waited = time.monotonic() - start
            if waited > timeout_s:
                raise (NeverDialled if self._dials_in else SimulatorError)(
                    f"{late} within {timeout_s:g} s; raise start_timeout_s if the program is just slow. "
                    f"{self.describe()}"
                )
            pause_s = min(0.03 + waited / 20, 0.5)

    def _is_listening(self, wait_s: float) -> bool:
        time.sleep(wait_s)
        return is_listening(self.port) or bool(unix_sockets(self.port))

    def _keep_to_loopback(self) -> None:
        try:
            keep_to_loopback(self.port, self._tree.members())
        except OSError as error:
            events.report(
                "simulator_exposed",
                f"Other machines can reach the simulator's port {self.port}, since {error}. Keep it behind a "
                "firewall, or pass open_port=True if this is intended.",
            )

    def _note_socket_files(self) -> None:
        self._socket_files.update(Path(os.path.realpath(path)) for path in unix_sockets(self.port))

    def _log_tail(self) -> str:
        try:
            with self.log_path.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
                lines = log.read().decode(errors="replace").splitlines()[-15:]
        except OSError:
            lines = []
        return "\n  ".join([f"Its log, {self.log_path}, {'ends:' if lines else 'is empty.'}", *lines])


def all_simulators() -> list[Simulator]:
    """The open simulators of this process."""
    return list(_running)


def simulators_of(contexts: Sequence[Context]) -> list[Simulator]:
    """The open simulators that were started under these context objects, compared by identity."""
    return [each for each in list(_running) if any(each._context is owner for owner in contexts)]


@atexit.register
def _close_all() -> None:
    for simulator in list(_running):
        simulator.close()


def _find_program(name: str) -> str:
    # Scripts installed beside this Python count, whether or not its venv is activated.
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts"), os.curdir])
    name = os.path.expanduser(name)
    if found := shutil.which(name, path=search):
        return os.path.abspath(found)
    if os.path.isfile(name):
        raise SimulatorError(f"The simulator {name} is not executable. Run: chmod +x {shlex.quote(name)}")
    raise SimulatorError(f"Found no simulator {name!r}, on PATH or relative to {os.getcwd()}.")


def _fill(text: str, port: int, here: Context) -> str:
    if "{gpu}" in text and here.render_gpu is None:
        raise SimulatorError(
            f"The simulator command asks for a GPU in {text!r}, but runner {here.runner_index} holds none. "
            "Set num_gpus_per_env_runner, or leave that argument out when marl.context().render_gpu is None."
        )
    return text.replace("{port}", str(port)).replace("{gpu}", str(here.render_gpu))


def _new_log(here: Context, env_index: int, port: int) -> Path:
    if here.log_dir is not None:
        role = "evaluation" if here.evaluation else "runner"
        path = here.log_dir / f"simulator-{role}{here.runner_index}-env{env_index}-{port}.log"
        with suppress(OSError):  # a full disk, or a node that does not have the run folder
            here.log_dir.mkdir(parents=True, exist_ok=True)
            path.touch()
            return path
    handle, name = tempfile.mkstemp(prefix=f"marl-simulator-{port}-", suffix=".log")
    os.close(handle)
    return Path(name)
