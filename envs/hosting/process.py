"""The runner's handle on an env's process: it launches the process, calls into it and ends it."""

import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from marl.envs.hosting.channel import Channel, described
from marl.envs.hosting.remote import Remote, RemoteCallable, revived
from marl.envs.hosting.server import DUMP_SIGNAL
from marl.errors import EnvError, MarlError, RemoteTraceback
from marl.processes import reaper_client, watchdog
from marl.processes.process_tree import ProcessTree

EXIT_WAIT_S = 3.0
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
# Its syntax is old enough for any interpreter to report why it cannot start. An interpreter without marl
# imports this folder as the package `marl_hosting`.
BOOT = """
import importlib, json, os, sys, traceback, types
module, folder, paths, files = json.loads(sys.argv.pop())
try:
    sys.path[:0] = paths
    sys.modules["marl_hosting"] = types.ModuleType("marl_hosting")
    sys.modules["marl_hosting"].__path__ = [folder]
    importlib.import_module(module).main(files)
except Exception:
    os.write(files["trace"], traceback.format_exc().encode())
    sys.exit(1)
"""


class SimulatorState(NamedTuple):
    """The last report from an env's process on one of its simulators, with the methods of a Simulator."""

    pid: int
    port: int
    has_ended: bool
    sentence: str
    description: str

    def ended(self) -> bool:
        """Whether the simulator's process had ended."""
        return self.has_ended

    def status(self) -> str:
        """A sentence on whether it ran, or how it ended."""
        return self.sentence

    def describe(self) -> str:
        """The simulator's status and last output."""
        return self.description


class EnvProcess:
    """A process of this interpreter, or of another `python` that imports from `folders`."""

    def __init__(self, python: str | None = None, folders: Sequence[str] = ()) -> None:
        self.simulators: list[SimulatorState] = []
        self._lock, self._tree = threading.RLock(), ProcessTree()
        self.calls_models = False
        self._awaits_reply = False  # whether a call has been sent whose reply is unread
        self._proxies = weakref.WeakValueDictionary[int, Remote]()
        self._received, self._dropped = Counter[int](), deque[int]()
        ours, theirs = socket.socketpair(), socket.socketpair()
        memories = [os.memfd_create(f"marl-{name}") for name in ("calls", "requests", "trace")]
        self._calls = Channel(ours[0].detach(), memories[0], self._pack, self._unpack)
        self._requests = Channel(theirs[0].detach(), memories[1], by_value, from_value)
        self._trace = os.fdopen(memories[2], "rb")
        self._poll = select.poll()
        for channel in (self._calls, self._requests):
            self._poll.register(channel.connection, select.POLLIN)
        files = {"calls": ours[1].fileno(), "requests": theirs[1].fileno()}
        files |= dict(zip(["calls_memory", "requests_memory", "trace"], memories, strict=True))
        module = "marl_hosting.server" if python else "marl.envs.hosting.hosted"
        paths = list(folders if python else map(str, sys.path))
        launch = json.dumps([module, str(Path(__file__).parent), paths, files])
        reaper_client.watch(self._tree)
        with ours[1], theirs[1]:
            self._process = subprocess.Popen(
                [python or sys.executable, "-c", BOOT, launch],
                stdin=subprocess.DEVNULL,
                env=_variables(bool(python)) | {self._tree.mark: "1"},
                pass_fds=list(files.values()),
                start_new_session=True,  # so that Ctrl-C reaches only us
            )
        self.pid = self._process.pid
        self._tree.adopt(self.pid)
        reaper_client.watch(self._tree)

    def call(self, function: str | Remote, /, *arguments: object, **keywords: object) -> Any:
        """Runs a command or a function in the process, and serves the env's model calls until it returns."""
        with self._lock:
            self.send(function, *arguments, **keywords)
            return self.result()

    def send(self, function: str | Remote, /, *arguments: object, **keywords: object) -> None:
        """Begins a call. Ask for its `result` before making another."""
        with self._exchange():
            if self._awaits_reply:  # an interrupt has cut that step short
                self._awaits_reply = False
                self._reply()
            self._calls.send((function, arguments, keywords, self._released()))
            self._awaits_reply = True

    def has_replied(self, deadline: float) -> bool:
        """Whether the reply arrives by this monotonic time, before any request from the env."""
        ready = self._poll.poll(max(deadline - time.monotonic(), 0) * 1000)
        return ready == [(self._calls.connection.fileno(), select.POLLIN)]

    def result(self) -> Any:
        """Waits for the call that `send` began, and returns its value."""
        with self._exchange():
            self._awaits_reply = False
            succeeded, value = self._reply()
        if not succeeded:
            raise revived(value)
        return value

    def stacks(self) -> RemoteTraceback | None:
        """The stack of each of the process's threads, now or when it crashed."""
        if self._process.poll() is None:
            self._process.send_signal(DUMP_SIGNAL)
            time.sleep(0.1)
        with suppress(ValueError):  # another thread has closed it
            if text := os.pread(self._trace.fileno(), 2**16, 0).decode(errors="replace"):
                return RemoteTraceback(f"\n{text}")
        return None

    def kill(self) -> None:
        """Kills the process, and all that it has started."""
        self._tree.end(gently=False)
        self._process.poll()

    def close(self) -> None:
        """Lets the process exit, and then ends whatever is left of it."""
        if not self._lock.acquire(timeout=0.5):  # it is stuck in a call
            self.kill()
            self._lock.acquire()
        try:
            self._calls.close()
            self._requests.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_WAIT_S)
            self._tree.end()
            self._process.poll()
            self._trace.close()
            reaper_client.forget(self._tree)
        finally:
            self._lock.release()

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (EOFError, OSError):
                raise self._death() from self.stacks()
            except (KeyboardInterrupt, SystemExit):  # its reply would be taken for the next call's
                self.kill()
                raise

    def _reply(self) -> tuple[bool, Any]:
        while True:
            ready = [file for file, _ in self._poll.poll(500)]
            if self._calls.connection.fileno() in ready:
                return self._calls.receive()
            if ready:
                self._serve_request()
            elif self._process.poll() is not None:  # one of its forks holds the sockets open
                raise EOFError

    def _serve_request(self) -> None:
        try:
            name, *arguments = self._requests.receive()
            self._requests.send((True, self._handler(name)(*arguments)))
        except Exception as error:  # if the process has gone, this fails too
            self._requests.send((False, described_whole(error)))

    def _handler(self, name: str) -> Callable[..., object]:
        if name == "progress":
            return watchdog.progress
        if name == "simulators":
            return lambda states: setattr(self, "simulators", states)
        from marl.perception import loading  # loads torch

        self.calls_models = True
        return loading.load_for_process if name == "load" else loading.infer_for_process

    def _death(self) -> EnvError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        if (status := self._process.returncode) is None:
            return EnvError("The env's process has closed its connection.")
        if status < 0:
            return EnvError(
                f"The env's process was killed by signal {-status} ({signal.strsignal(-status)})."
            )
        return EnvError(f"The env's process exited with status {status}.")

    def _released(self) -> list[tuple[int, int]]:
        """The references whose proxies were garbage-collected, and how often each had been received."""
        keys = {self._dropped.popleft() for _ in range(len(self._dropped))}
        return [(key, self._received.pop(key)) for key in keys if key not in self._proxies]

    def _pack(self, value: Any) -> tuple[str, object]:
        if isinstance(value, dict) and hasattr(value, "vector_index"):  # an EnvContext
            return "env_config", (
                dict(value),
                *attrgetter("worker_index", "vector_index", "num_workers")(value),
            )
        return ("reference", value._remote_key) if isinstance(value, Remote) else by_value(value)

    def _unpack(self, kind: str, content: Any, is_callable: bool = False, is_routine: bool = False) -> object:
        if kind != "reference":
            return revived(content) if kind == "error" else from_value(kind, content)
        self._received[content] += 1
        if (proxy := self._proxies.get(content)) is None:
            proxy = (RemoteCallable if is_callable else Remote)(self.call, content, is_routine)
            self._proxies[content] = proxy
            weakref.finalize(proxy, self._dropped.append, content).atexit = False
        return proxy


def by_value(value: object) -> tuple[str, object]:
    """Packs any value for a Channel, by pickling it."""
    return "pickled", cloudpickle.dumps(value, 4)


def from_value(kind: str, content: Any) -> object:
    """Unpacks what `by_value` packed. Content of any other kind is returned unchanged."""
    return pickle.loads(content) if kind == "pickled" else content


def described_whole(error: BaseException) -> dict[str, Any]:
    """An exception as plain data. marl's own errors are pickled too, to keep their class and bad sample."""
    is_ours = isinstance(error, MarlError) and type(error).__module__.startswith("marl.")
    return described(error) | ({"pickled": cloudpickle.dumps(error)} if is_ours else {})


def _variables(foreign: bool) -> dict[str, str]:
    """The environment variables for an env's process. A `foreign` one must not find our packages."""
    variables = ({} if "OMP_NUM_THREADS" in os.environ else ONE_THREAD) | dict(os.environ)
    if foreign:
        variables.pop("PYTHONHOME", None)
        variables["PYTHONPATH"] = os.pathsep.join(own_code(variables.get("PYTHONPATH", "").split(os.pathsep)))
    return variables


def own_code(folders: Sequence[str]) -> list[str]:
    """The folders that hold the user's own code, and not installed packages."""
    return [
        each for each in folders if each and not {"site-packages", "dist-packages"} & set(Path(each).parts)
    ]
