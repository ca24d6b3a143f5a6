"""A server that listens before its level has loaded, and that leaves TCP after its first client."""

import os
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from harness import ROOT, until

import marl
from marl.devices.context import Context
from marl.envs.vector.worker import EnvWorker, WorkerOptions
from marl.errors import UnrealCVError, UnrealCVTimeout
from marl.processes.watchdog import Overdue, Watchdog
from marl.simulators import UnrealCVClient
from marl.simulators.ports import launches


def late(*arguments, **options):
    return marl.Simulator(
        [sys.executable, ROOT / "tests/support/late_server.py", "{port}", *arguments], **options
    )


@pytest.mark.parametrize("threaded", [False, True])
def test_the_greeting_and_the_first_reply_outlast_both_deadlines_and_no_later_one_does(threaded):
    watchdog = Watchdog(step_s=0.4)
    watchdog.start()
    host = EnvWorker(Context(), WorkerOptions(print, threaded, watchdog))
    with (
        late(0.7, 0.7) as simulator,
        closing(watchdog),
        watchdog.armed(),
        host.call("reset", lambda: UnrealCVClient(simulator.port, timeout_s=0.2)) as client,
    ):
        assert host.call("step", client.request_batch, ["one", "two"]) == ["one", "two"]
        with pytest.raises(UnrealCVTimeout, match=r"after 0\.2 s"):
            client.request("hang")
        client.timeout_s = 5
        with pytest.raises(Overdue, match="step_timeout_s"):
            host.call("step", client.request, "hang")


def test_a_level_that_never_loads_names_the_setting():
    with (
        late(0, 60) as simulator,
        UnrealCVClient(simulator.port, timeout_s=0.1, start_timeout_s=0.5) as client,
    ):
        with pytest.raises(UnrealCVTimeout, match=r"after 0\.5 s.*Raise start_timeout_s"):
            client.request("one")
        with pytest.raises(UnrealCVTimeout, match=r"after 0\.1 s.*one client at a time"):
            UnrealCVClient(simulator.port, timeout_s=0.1)


def test_a_program_that_dies_while_loading_fails_at_once():
    with late(0, 60) as simulator, UnrealCVClient(simulator.port) as client:
        start = time.monotonic()
        os.kill(simulator.pid, 9)
        with pytest.raises(UnrealCVError, match="Lost"):
            client.request("one")
        with pytest.raises(UnrealCVError, match="Lost"):
            UnrealCVClient(simulator.port)
    assert time.monotonic() - start < 5


@pytest.mark.parametrize("absolute", [True, False])
def test_the_socket_beside_the_binary_is_found_by_the_port_alone_and_cleared_away(absolute):
    folder = Path("My Game")
    folder.mkdir()
    # Through /proc, since a socket's path has 108 bytes at most.
    start = f"/proc/{os.getpid()}/cwd/{folder}/" if absolute else ""
    with late(0, 0, start + "{port}.socket", cwd=folder) as simulator:
        for attempt in ("tcp", "while it moves", "attached"):
            if attempt == "attached":
                del launches[simulator.port]  # as in another process
            with UnrealCVClient(simulator.port) as client:
                assert client.request(attempt) == attempt
        assert os.listdir(folder) == [f"{simulator.port}.socket"]
        if absolute:
            simulator.kill()
    assert not os.listdir(folder)


def test_the_socket_of_a_program_that_crashed_is_cleared_away_too():
    with late(0, 0, "{port}.socket", ini="unrealcv.ini") as simulator:
        for _ in range(2):
            UnrealCVClient(simulator.port).close()
        os.kill(simulator.pid, 9)
        until(simulator.ended)
        assert os.listdir() == [f"{simulator.port}.socket"]
    assert not os.listdir()
