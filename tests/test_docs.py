import re
import runpy
from pathlib import Path

import pytest
from harness import ROOT

from marl.config.experiment import load_experiment
from marl.envs.active_pose.options import Options

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def test_the_settings_tables_match_the_code():
    script = runpy.run_path(ROOT / "docs/settings_tables.py")
    page = "".join(each.read_text() for each in script["PAGES"])
    assert "`num_env_runners`" in page and "`commands.step`" in page
    assert page == script["refreshed"](page), "run python docs/settings_tables.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_experiment_in_the_manual_is_accepted_and_its_python_compiles(page):
    if page.name == "extending.md":
        pytest.skip("test_extending.py runs it")
    for name in ("my_project", "envs"):
        Path(name).mkdir()
    for language, code in re.findall(r"(?s)```(yaml|python)\n(.*?)```", page.read_text()):
        if language == "python":
            compile(code, page.name, "exec")
            continue
        whole = re.search(r"(?m)^(algorithm|extends):", code)
        Path("snippet.yaml").write_text(code if whole else f"extends: cue-matching\n{code}")
        if (settings := load_experiment("snippet.yaml").settings).env == "active-pose":
            Options.check(settings.env_config)
