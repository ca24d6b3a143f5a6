import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fakes import ECHO_SERVER
from harness import environment

import marl
from marl.errors import SimulatorError
from marl.simulators import UnrealCVClient
from marl.simulators.ini import port_in

INI = Path("build/unrealcv.ini")
STOCK = "[UnrealCV.Core]\r\nPort=9000\r\nWidth=320\r\nHeight=240\r\nFOV=90\r\n"
# Like the plugin, it saves the file as it starts.
READ = f"port=$(sed -n s/^Port=//p {INI}); cp {INI} seen; echo EnableInput=True >> {INI}"
SERVE = ["sh", "-c", f"{READ}; exec {shlex.join(ECHO_SERVER[:-1])} $port"]


@pytest.fixture(autouse=True)
def _folder(_own_folder):
    INI.parent.mkdir()


def state():
    return {
        file.name: (file.read_bytes(), (found := file.lstat()).st_mode, found.st_mtime_ns, found.st_ino)
        for file in INI.parent.iterdir()
    }


@pytest.mark.parametrize(
    ("before", "rest"),
    [
        ("", "Width=640\nHeight=480\n"),
        (STOCK, "Width=320\nHeight=240\nFOV=90\n"),
        ("[Net]\nPort=1", "Width=640\nHeight=480\n[Net]\nPort=1\n"),
        (
            "; café\n[Net]\nWidth=1\n[unrealcv.core]\nFOV=90\nheight = 24\nport = 9\nPort=8\n[More]\nPort=1",
            "Width=640\nHeight=24\nFOV=90\n[Net]\nWidth=1\n[More]\nPort=1\n",
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_the_patch_has_the_official_layout_and_is_undone(before, rest, encoding):
    INI.write_bytes(before.encode(encoding))
    INI.chmod(0o440)
    found = state()
    with port_in(INI, 9101):
        assert INI.read_bytes().decode() == f"[UnrealCV.Core]\nPort=9101\n{rest}"
        assert INI.stat().st_mode & 0o777 == 0o440
    assert state() == found


@pytest.mark.parametrize("kind", ["absent", "file", "link"])
def test_it_is_as_it_was_found_after_a_start_and_after_a_failed_one(kind):
    if kind != "absent":
        INI.write_bytes(STOCK.encode("utf-16"))
    if kind == "link":
        INI.symlink_to(INI.rename(INI.with_name("shared.ini")).name)
    found = state()
    with marl.Simulator(SERVE, ini=INI) as simulator:
        assert state() == found
        assert int(Path("seen").read_text().split()[1][-4:]) == simulator.port  # as the launcher reads it
    for script in (f"{READ}; exit 1", f"trap 'echo late >> {INI}; exit' TERM; sleep 60 & wait"):
        with pytest.raises(SimulatorError, match="open"):
            marl.Simulator(["sh", "-c", script], ini=INI, start_timeout_s=0.1)
        assert state() == found


def test_launches_that_share_it_take_turns():
    INI.write_text(STOCK)
    found = state()

    def reaches_its_own(_):
        with marl.Simulator(SERVE, ini=INI) as simulator, UnrealCVClient(simulator.port) as client:
            return client.request("pid") == str(simulator.pid)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(reaches_its_own, range(4)))
    assert state() == found


@pytest.mark.parametrize("kind", ["absent", "file", "edited since"])
def test_the_next_launch_undoes_the_patch_of_a_killed_one(kind):
    if kind != "absent":
        INI.write_text(STOCK)
    found = state()
    script = f"""
import os, pathlib
from marl.simulators.ini import port_in
with port_in(pathlib.Path("{INI}"), 9101):
    os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script], env=environment()).returncode == -9
    if kind == "edited since":
        INI.write_text("[UnrealCV.Core]\nFOV=60\n")
        found = {INI.name: state()[INI.name]}
    with port_in(INI, 9102):
        assert "Port=9102" in INI.read_text()
    assert state() == found


@pytest.mark.parametrize("ini", ["build", "typo/unrealcv.ini"])
def test_a_path_that_cannot_be_an_ini_is_refused(ini):
    with pytest.raises(SimulatorError, match="beside the binary"):
        marl.Simulator(SERVE, ini=ini)
    assert os.listdir() == ["build"] and not state()
