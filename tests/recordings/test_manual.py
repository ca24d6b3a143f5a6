import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from harness import ROOT, marl_says, played_by

import marl
from marl.envs.games import CueMatching


@pytest.mark.slow
def test_the_pages_commands_and_programs_run(capsys, monkeypatch):
    sys.path.insert(0, str(Path.cwd()))
    monkeypatch.delitem(sys.modules, "my_lab", raising=False)
    for language, code in re.findall(r"(?s)```(\w*)\n(.*?)```", (ROOT / "docs/recordings.md").read_text()):
        if named := re.match(r"# (\w+\.py)", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            Path("program.py").write_text(code)
            runpy.run_path("program.py")
        elif language == "yaml":
            Path("offline.yaml").write_text(code)
            marl_says("train", "offline.yaml", "seed=0", "input_updates=200", "--out", "runs/no-env")
        else:
            for line in code.splitlines():
                marl_says(*shlex.split(line)[1:])
    del sys.modules["my_lab"]
    assert capsys.readouterr().out.split()[-10:] == ["10.0"] * 10
    for run in ("clone", "qmix", "offline", "no-env"):
        assert played_by(marl.load_policy(f"runs/{run}"), CueMatching()) > 9  # random play earns 2.5
    assert json.loads(Path("more/recording.json").read_text())["format"] == 1
