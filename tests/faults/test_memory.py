import subprocess
import sys

import numpy as np

from marl.cluster.startup import node_is_full
from marl.processes.memory import MemoryWatch
from marl.processes.process_tree import ProcessTree


def test_by_default_a_runner_is_recycled_once_it_has_grown_and_its_node_is_nearly_full(monkeypatch):
    def excess(threshold):
        monkeypatch.setenv("RAY_memory_usage_threshold", str(threshold))
        watch._next_check = 0
        watch.look()
        return watch.excess

    watch = MemoryWatch(ProcessTree(), None, node_is_full)
    settled = watch.settle()
    assert not excess(0)
    leak = np.ones(int(0.4 * settled * 2**17))
    assert not excess(1.1) and "nearly full" in excess(0) and leak.all()


def test_simulators_count():
    script = "hoard = b'x' * 200 * 2**20; print(flush=True); input()"
    watch = MemoryWatch(tree := ProcessTree(), None, node_is_full)
    before = watch.settle()
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        tree.adopt(child.pid)
        assert 190 < watch.megabytes() - before < 250
        tree.end()
