import subprocess
import sys

import numpy as np

from marl.faults.brood import Brood
from marl.faults.memory import MemoryWatch
from marl.rllib.cluster import node_is_full


def test_by_default_a_runner_is_recycled_once_it_has_grown_and_its_node_is_nearly_full(monkeypatch):
    def excess(threshold):
        monkeypatch.setenv("RAY_memory_usage_threshold", str(threshold))
        watch._next_look = 0
        watch.look()
        return watch.excess

    watch = MemoryWatch(Brood(), None, node_is_full)
    settled = watch.settle()
    assert not excess(0)
    leak = np.ones(int(0.4 * settled * 2**17))
    assert not excess(1.1) and "nearly full" in excess(0) and leak.all()


def test_simulators_count():
    script = "hoard = b'x' * 200 * 2**20; print(flush=True); input()"
    watch = MemoryWatch(brood := Brood(), None, node_is_full)
    before = watch.settle()
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        brood.adopt(child.pid)
        assert 190 < watch.megabytes() - before < 250
        brood.end()
