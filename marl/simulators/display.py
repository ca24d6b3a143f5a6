"""A virtual X display, for a program that renders on a machine with no screen."""

import os
import select
import shutil
import struct
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from marl.errors import SimulatorError
from marl.processes import reaper_client
from marl.processes.process_tree import ProcessTree

SCREEN = "1280x720x24"
START_S = 30.0
ANY_ADDRESS = 0xFFFF  # the family of an Xauthority entry that matches every display


class VirtualDisplay:
    """An Xvfb server that lasts until `close`. Only a program that has its `variables` can connect."""

    def __init__(self, log_path: Path) -> None:
        if not (program := shutil.which("Xvfb")):
            raise SimulatorError(
                "The simulator needs a display, DISPLAY is not set, and Xvfb is not installed. "
                "On Debian or Ubuntu, run: apt-get install xvfb"
            )
        # The cookie is in memory and the socket is abstract, so that a kill leaves no file behind.
        self._cookie = os.fdopen(os.memfd_create("marl-xauthority"), "wb", buffering=0)
        fields = (b"", b"", b"MIT-MAGIC-COOKIE-1", os.urandom(16))
        counted = (struct.pack(">H", len(each)) + each for each in fields)
        self._cookie.write(struct.pack(">H", ANY_ADDRESS) + b"".join(counted))
        authority = f"/proc/{os.getpid()}/fd/{self._cookie.fileno()}"
        self._tree = ProcessTree()
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self.variables = {"DISPLAY": f":{self._start(program, authority, log_path)}"}
        except BaseException:
            self.close()
            raise
        self.variables["XAUTHORITY"] = authority

    def close(self) -> None:
        """Stops the server. Safe to call again."""
        self._tree.end()
        if self._process:
            self._process.poll()
        reaper_client.forget(self._tree)
        self._cookie.close()

    def _start(self, program: str, authority: str, log_path: Path) -> int:
        """Launches the server, and returns the number that it has chosen, once it accepts clients."""
        ours, theirs = os.pipe()
        options = ["-auth", authority, "-nolisten", "tcp", "-nolisten", "unix", "-noreset"]
        reaper_client.watch(self._tree)
        with open(ours, "rb", buffering=0) as answer:
            with open(theirs, "wb"), log_path.open("ab") as log:
                self._process = subprocess.Popen(
                    [program, "-displayfd", str(theirs), "-screen", "0", SCREEN, *options],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, self._tree.mark: "1"},
                    pass_fds=[theirs],
                    start_new_session=True,
                )
            self._tree.adopt(self._process.pid)
            reaper_client.watch(self._tree)
            line, deadline, waiting = b"", time.monotonic() + START_S, select.poll()
            waiting.register(answer)
            # Xvfb exits if the pipe closes before it has written the newline.
            while not line.endswith(b"\n") and waiting.poll(max(deadline - time.monotonic(), 0) * 1000):
                if not (part := answer.read(16)):
                    break
                line += part
        with suppress(ValueError):
            return int(line)
        raise SimulatorError(f"The virtual display, Xvfb, did not start. Its output is in {log_path}.")
