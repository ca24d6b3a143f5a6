"""Programs that connect to marl, and programs that need a display."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import environment, survivors

import marl
from marl.errors import SimulatorError
from marl.simulators.ports import is_listening

needs_xvfb = pytest.mark.skipif(not shutil.which("Xvfb"), reason="needs Xvfb")
DIAL = """
import os, socket, sys, time
listening = open("/proc/net/tcp").read()
line = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
"""
# The X11 greeting, with the cookie that ends the authority file and with a wrong one. 1 is success.
GREET = """
def greeting(cookie):
    server = socket.socket(socket.AF_UNIX)
    server.connect("\\0/tmp/.X11-unix/X" + os.environ["DISPLAY"][1:])
    server.sendall(b"l\\0\\x0b\\0\\0\\0\\x12\\0\\x10\\0\\0\\0MIT-MAGIC-COOKIE-1\\0\\0" + cookie)
    return server.recv(1)
line.sendall(greeting(open(os.environ["XAUTHORITY"], "rb").read()[-16:]) + greeting(bytes(16)))
"""


def dialler(code):
    return [sys.executable, "-S", "-c", f"{DIAL}\n{code}\ntime.sleep(60)", "{port}"]


def displays_of(process):
    return [child for child in process.children() if child.name() == "Xvfb"]


def test_a_program_is_heard_on_loopback_and_only_once():
    code = "line.sendall(b'%d' % (' 0100007F:%04X 00000000:0000 0A' % int(sys.argv[1]) in listening))"
    with marl.Simulator(dialler(code), dials_in=True) as simulator:
        assert simulator.connection.recv(1) == b"1" and not is_listening(simulator.port)
    assert simulator.connection.fileno() == -1 and not survivors([simulator.pid], patience_s=0)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo no scene; exit 3", r"(?s)status 3.*no scene"),
        ("sleep 60", "within 0.5 s; raise start_timeout_s"),
    ],
)
def test_one_that_never_dials_is_explained_and_ended(script, message):
    start = time.monotonic()
    with pytest.raises(SimulatorError, match=message) as caught:
        marl.Simulator(
            ["sh", "-c", f"echo $$ $0 > pid; {script}", "{port}"], dials_in=True, start_timeout_s=0.5
        )
    pid, port = map(int, Path("pid").read_text().split())
    assert "Nothing connected to port" in str(caught.value) and time.monotonic() - start < 10
    assert not survivors([pid]) and not is_listening(port)


def test_an_open_port_is_refused():
    with pytest.raises(SimulatorError, match="Leave out open_port"):
        marl.Simulator(dialler(""), dials_in=True, open_port=True)


@needs_xvfb
def test_a_virtual_display_admits_only_its_program_and_ends_with_it(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    with marl.Simulator(dialler(GREET), dials_in=True, display=True) as simulator:
        assert simulator.connection.recv(2) == b"\1\0"
        (display,) = displays_of(psutil.Process())
        assert not display.net_connections("inet")
    assert not survivors([display.pid], patience_s=0)


@needs_xvfb
def test_a_virtual_display_ends_when_its_owner_is_killed():
    start = f"marl.Simulator({dialler('')}, dials_in=True, display=True)"
    script = [sys.executable, "-c", f"import marl, time; print({start}.pid, flush=True); time.sleep(60)"]
    with subprocess.Popen(script, stdout=subprocess.PIPE, env=environment(DISPLAY="")) as owner:
        pid = int(owner.stdout.readline())
        (display,) = displays_of(psutil.Process(owner.pid))
        owner.kill()
    assert not survivors([pid, display.pid])


def test_a_real_display_is_used_and_a_missing_xvfb_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    command = dialler("line.sendall(os.environ['DISPLAY'].encode())")
    with marl.Simulator(command, env={"DISPLAY": ":77"}, dials_in=True, display=True) as simulator:
        assert simulator.connection.recv(9) == b":77"
    with pytest.raises(SimulatorError, match="apt-get install xvfb"):
        marl.Simulator(command, env={"DISPLAY": ""}, dials_in=True, display=True)
