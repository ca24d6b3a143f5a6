import re
import runpy

import pytest
from harness import ROOT


def test_the_settings_tables_match_the_code():
    script = runpy.run_path(ROOT / "docs/settings_tables.py")
    page = "".join(each.read_text() for each in script["PAGES"])
    assert "`num_env_runners`" in page and "`commands.step`" in page
    assert page == script["refreshed"](page), "run python docs/settings_tables.py"


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/**/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
