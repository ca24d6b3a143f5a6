import re
import sys
import uuid

from harness import ROOT, processes_marked, run, survivors


def returns(example, *arguments):
    mark = str(uuid.uuid4())
    shown = run(sys.executable, ROOT / "examples" / example, *arguments, MARK=mark).stdout
    assert not survivors(processes_marked(mark))
    return list(map(float, re.findall(r"return (\S+) of 10", shown)))


def test_the_tune_script():
    trials = returns("tune_grid.py", "--simulated-gpus", 1)
    assert len(trials) == 2 and min(trials) > 8  # random play earns 2.5


def test_the_own_env_script():
    curve = returns("own_env.py")
    assert curve[0] < 3 and curve[-1] > 6  # the first iteration is random play
