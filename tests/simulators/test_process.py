import os
import shlex
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from fakes import ECHO_SERVER
from harness import environment, survivors

import marl
from marl.devices.context import Context
from marl.envs.vector.worker import EnvWorker, WorkerOptions
from marl.errors import SimulatorError
from marl.processes import process_tree
from marl.processes.watchdog import Watchdog
from marl.simulators import UnrealCVClient, ports

SERVE = shlex.join(ECHO_SERVER)


def test_readiness_leaves_the_only_connection_unused():
    with marl.Simulator(["sh", "-c", f"echo warming up; sleep 1; exec {SERVE}"]) as simulator:
        with UnrealCVClient(simulator.port) as client:
            assert client.request("pid") == str(simulator.pid)
        assert "warming up" in simulator.log_path.read_text()
    simulator.close()
    assert not psutil.pid_exists(simulator.pid)


def test_a_slow_start_is_waited_for_also_inside_a_timed_step():
    watchdog = Watchdog(step_s=1)
    watchdog.start()
    host = EnvWorker(Context(), WorkerOptions(print, watchdog=watchdog))
    with closing(watchdog), watchdog.armed():
        simulator = host.call("reset", marl.Simulator, ["sh", "-c", f"sleep 15; exec {SERVE}"])
    with simulator, UnrealCVClient(simulator.port) as client:
        assert client.request("pid") == str(simulator.pid)


def test_a_program_that_exits_fails_at_once_with_its_log():
    start = time.monotonic()
    with pytest.raises(SimulatorError, match=r"(?s)status 1.*no Vulkan driver"):
        marl.Simulator(["sh", "-c", "echo no Vulkan driver >&2; exit 1", "{port}"])
    assert time.monotonic() - start < 10


def test_a_program_that_never_listens_is_ended():
    with pytest.raises(SimulatorError, match="start_timeout_s"):
        marl.Simulator(["sh", "-c", "echo $$ > pid; sleep 60", "{port}"], start_timeout_s=0.5)
    assert not survivors([int(Path("pid").read_text())])


def test_a_launcher_may_leave_the_program_in_the_background():
    with marl.Simulator(["sh", "-c", f"(sleep 0.3; exec {SERVE}) &"]) as simulator:
        client = UnrealCVClient(simulator.port)
        pid = int(client.request("pid"))
    assert not survivors([pid])


def test_close_ends_the_whole_tree(monkeypatch):
    monkeypatch.setattr(process_tree, "GRACE_S", 0.5)
    with marl.Simulator(
        ["sh", "-c", f"trap '' TERM; setsid sleep 60 & sleep 60 & {SERVE}; sleep 60"]
    ) as simulator:
        tree = [
            simulator.pid,
            *(child.pid for child in psutil.Process(simulator.pid).children(recursive=True)),
        ]
    assert len(tree) == 4 and not survivors(tree, patience_s=0)


def test_simulators_end_when_their_owner_is_killed():
    script = f"import marl, time; print(marl.Simulator({ECHO_SERVER}).pid, flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment()) as owner:
        pid = int(owner.stdout.readline())
        owner.kill()
    assert not survivors([pid])


def test_a_leased_port_is_not_given_out_again_before_anything_binds_it(monkeypatch):
    monkeypatch.setattr(ports, "PORTS", range(31800, 32000))
    leases = [ports.PortLease() for _ in range(100)]
    assert len({lease.port for lease in leases}) == 100
    for lease in leases:
        lease.release()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["absent.sh", "{port}"], "Found no simulator 'absent.sh'"),
        (["./plain.sh", "{port}"], "chmod"),
        (["sleep", "1"], "has no {port}"),
        (["sleep", "{port}", "-graphicsadapter={gpu}"], "num_gpus_per_env_runner"),
    ],
)
def test_bad_commands_are_explained(command, message, monkeypatch):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    Path("plain.sh").touch()
    with pytest.raises(SimulatorError, match=message):
        marl.Simulator(command)
