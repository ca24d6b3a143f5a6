import json
import os
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import psutil
import pytest
from harness import run

from marl.simulators import exposure
from marl.simulators.private_network import PrivateNetwork

SERVER = """
import socket, sys
with socket.create_server(("0.0.0.0", int(sys.argv[1]))) as listener:
    listener.accept()[0].sendall(listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
"""
WHERE = """
import os, socket
with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
    print(os.readlink("/proc/self/ns/net"), os.getuid())
"""
LAUNCH = """
import json, socket, sys
import marl
from marl.processes import events

for is_open in (False, True):
    with marl.Simulator([sys.executable, "-S", "server.py", "{port}"], open_port=is_open) as simulator:
        device = socket.create_connection(("127.0.0.1", simulator.port)).recv(16).decode().strip("\\0")
    print(json.dumps([device, [event.message for event in events.drain()]]))
"""


@pytest.fixture
def network():
    try:
        made = PrivateNetwork()
    except OSError as error:
        pytest.skip(f"needs a network namespace: {error}")
    with closing(made):
        yield made


def test_a_private_network_is_shared_by_its_programs_and_has_a_loopback(network):
    first, second = (
        run(*network.command(sys.executable, "-S", "-c", WHERE)).stdout.split() for _ in range(2)
    )
    assert first == second and first[0] != os.readlink("/proc/self/ns/net") and first[1] == str(os.getuid())


def test_a_simulator_that_binds_every_interface_is_tied_to_loopback(network):
    Path("server.py").write_text(SERVER)
    tied, opened = map(json.loads, run(*network.command(sys.executable, "-c", LAUNCH)).stdout.splitlines())
    assert opened == ["", []]
    if tied[1] and "the system refuses" in tied[1][0]:
        pytest.skip(tied[1][0])
    assert tied == ["lo", []]


@pytest.mark.parametrize(
    ("address", "pid", "cause"), [("0.0.0.0", 8, "did not start"), ("192.0.2.1", 7, "bound to the address")]
)
def test_a_port_that_cannot_be_tied_is_reported(monkeypatch, address, pid, cause):
    listener = mock.Mock(status=psutil.CONN_LISTEN, laddr=mock.Mock(ip=address, port=9000), pid=pid)
    monkeypatch.setattr(psutil, "net_connections", lambda kind: [listener])
    monkeypatch.setattr(exposure, "_tie", mock.Mock(side_effect=AssertionError))
    with pytest.raises(OSError, match=cause):
        exposure.keep_to_loopback(9000, [7])
